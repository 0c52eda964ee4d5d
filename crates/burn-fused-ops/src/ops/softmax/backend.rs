use super::{SoftmaxOptions, composed};
use burn::backend::{Backend, backend_extension, tensor::FloatTensor};

/// The backend trait of the softmax.
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait SoftmaxOps: Backend {
    /// [`softmax_with`](crate::softmax_with), with f32 temperatures.
    #[fusion(dtype = options.output_dtype(logits), shape = logits)]
    fn temperature_softmax(
        logits: FloatTensor<Self>,
        temperature: FloatTensor<Self>,
        options: SoftmaxOptions,
    ) -> FloatTensor<Self>;

    /// The gradient of the logits, given that of the `probabilities`, in their dtype.
    #[fusion(dtype = probabilities, shape = probabilities)]
    fn temperature_softmax_backward(
        probabilities: FloatTensor<Self>,
        gradient: FloatTensor<Self>,
        temperature: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        composed::backward::<Self>(probabilities, gradient, temperature)
    }
}
