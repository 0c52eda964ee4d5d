use super::{SOFTMAX, SoftmaxOps, SoftmaxOptions};
use crate::support::autodiff::{recorded, untracked};
use burn::backend::{
    Autodiff, TensorMetadata, autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::FloatTensor,
};

impl<B: SoftmaxOps, C: CheckpointStrategy> SoftmaxOps for Autodiff<B, C> {
    fn temperature_softmax(
        logits: FloatTensor<Self>,
        temperature: FloatTensor<Self>,
        options: SoftmaxOptions,
    ) -> FloatTensor<Self> {
        let temperature = untracked::<B, C>(SOFTMAX, "temperature", temperature);
        let (dtype, (logits, node)) = (logits.dtype(), logits.into_parts());
        let output = B::temperature_softmax(logits, temperature.clone(), options);
        recorded::<B, C, 1>([node], output.clone(), move |gradient| {
            [B::float_cast(
                B::temperature_softmax_backward(output, gradient, temperature),
                dtype.into(),
            )]
        })
    }
}
