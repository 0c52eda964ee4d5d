use super::{Activation, fallback};
use crate::support::{arguments::MaybeFloat, composition::written_over};
use burn::backend::{Backend, backend_extension, tensor::FloatTensor};

/// The backend trait of every [`Activation`].
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait FusedActivationOps: Backend {
    /// [`activate_into`](crate::activate_into), where `output` is optional.
    #[fusion(dtype = input, shape = activation.output_shape(input))]
    fn activate(
        input: FloatTensor<Self>,
        #[extension_type] output: MaybeFloat<Self>,
        activation: Activation,
    ) -> FloatTensor<Self> {
        let result = fallback::activate::<Self>(input.clone(), activation);
        match output.get().or((!activation.is_gated()).then_some(input)) {
            Some(target) => written_over::<Self>(target, result),
            None => result,
        }
    }

    /// The gradient of `input`, given that of its activation.
    #[fusion(dtype = input, shape = input)]
    fn activate_backward(
        input: FloatTensor<Self>,
        gradient: FloatTensor<Self>,
        activation: Activation,
    ) -> FloatTensor<Self> {
        fallback::backward::<Self>(input, gradient, activation)
    }
}
