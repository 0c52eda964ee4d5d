use super::{NormOptions, RmsNormOps};
use crate::support::{
    arguments::MaybeFloat,
    autodiff::{inner_maybe, recorded},
};
use burn::backend::{
    Autodiff, AutodiffBackend, autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::FloatTensor,
};

impl<B: RmsNormOps, C: CheckpointStrategy> RmsNormOps for Autodiff<B, C> {
    fn rms_norm(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> FloatTensor<Self> {
        if input.is_tracked() || weight.is_tracked() {
            let [rows, gains] = [&input, &weight].map(|tensor| tensor.primitive().clone());
            let normed = B::rms_norm(rows, gains, MaybeFloat::None, options);
            return recorded_norm::<B, C>(input, weight, normed, options);
        }
        let [input, weight] = [input, weight].map(Self::inner);
        Self::from_inner(B::rms_norm(input, weight, inner_maybe(output), options))
    }

    fn add_rms_norm(
        input: FloatTensor<Self>,
        residual: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> (FloatTensor<Self>, FloatTensor<Self>) {
        if input.is_tracked() || residual.is_tracked() || weight.is_tracked() {
            let ((input, first), (residual, second)) = (input.into_parts(), residual.into_parts());
            let gains = weight.primitive().clone();
            let (normed, sum) = B::add_rms_norm(input, residual, gains, MaybeFloat::None, options);
            let sum =
                recorded::<B, C, 2>([first, second], sum, |gradient| [gradient.clone(), gradient]);
            return (recorded_norm::<B, C>(sum.clone(), weight, normed, options), sum);
        }
        let [input, residual, weight] = [input, residual, weight].map(Self::inner);
        let (normed, sum) = B::add_rms_norm(input, residual, weight, inner_maybe(output), options);
        (Self::from_inner(normed), Self::from_inner(sum))
    }
}

fn recorded_norm<B: RmsNormOps, C: CheckpointStrategy>(
    input: FloatTensor<Autodiff<B, C>>,
    weight: FloatTensor<Autodiff<B, C>>,
    normed: FloatTensor<B>,
    options: NormOptions,
) -> FloatTensor<Autodiff<B, C>> {
    let ((input, first), (weight, second)) = (input.into_parts(), weight.into_parts());
    let gradients = move |gradient| B::rms_norm_backward(input, weight, gradient, options).into();
    recorded::<B, C, 2>([first, second], normed, gradients)
}
