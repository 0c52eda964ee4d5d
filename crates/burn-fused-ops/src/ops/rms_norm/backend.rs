use super::{NormOptions, fallback::backward, normalize};
use crate::support::{
    arguments::MaybeFloat,
    composition::{rounded_sum, written_over},
};
use burn::backend::{Backend, backend_extension, tensor::FloatTensor};

/// The backend trait of the RMS norms.
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait RmsNormOps: Backend {
    /// [`rms_norm_into`](crate::rms_norm_into), where `output` is optional.
    #[fusion(dtype = input, shape = input)]
    fn rms_norm(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        #[extension_type] output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> FloatTensor<Self> {
        let normed = normalize::<Self>(input.clone(), weight, options);
        written_over::<Self>(output.get().unwrap_or(input), normed)
    }

    /// [`add_rms_norm_into`](crate::add_rms_norm_into), where `output` is optional. It returns the
    /// norm, then the new residual.
    #[fusion(meta = |input, _, _, _, _| (input.clone(), input.clone()))]
    fn add_rms_norm(
        input: FloatTensor<Self>,
        residual: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        #[extension_type] output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> (FloatTensor<Self>, FloatTensor<Self>) {
        let sum = rounded_sum::<Self>(input.clone(), residual.clone());
        let normed = normalize::<Self>(sum.clone(), weight, options);
        let residual = written_over::<Self>(residual, sum);
        (written_over::<Self>(output.get().unwrap_or(input), normed), residual)
    }

    /// The gradients of `input` and `weight`, given that of their norm.
    #[fusion(meta = |input, weight, _, _| (input.clone(), weight.clone()))]
    fn rms_norm_backward(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        gradient: FloatTensor<Self>,
        options: NormOptions,
    ) -> (FloatTensor<Self>, FloatTensor<Self>) {
        backward::<Self>(input, weight, gradient, options)
    }
}
