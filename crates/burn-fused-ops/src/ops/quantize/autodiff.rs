use super::{Fp8Rows, QUANTIZE, QuantizeOps};
use crate::{
    ops::rms_norm::{NORM, NormOptions},
    support::autodiff::untracked,
};
use burn::backend::{
    Autodiff, AutodiffBackend, Backend,
    autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::{FloatTensor, IntTensor},
};

impl<B: QuantizeOps, C: CheckpointStrategy> QuantizeOps for Autodiff<B, C> {
    fn quantize_rows(input: FloatTensor<Self>, gated: bool) -> Fp8Rows<Self> {
        Fp8Rows::outer(B::quantize_rows(untracked::<B, C>(QUANTIZE, "input", input), gated))
    }

    fn quantize_norm(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        options: NormOptions,
    ) -> Fp8Rows<Self> {
        let [input, weight] =
            [input, weight].map(|tensor| untracked::<B, C>(NORM, "tensors", tensor));
        Fp8Rows::outer(B::quantize_norm(input, weight, options))
    }

    fn quantize_add_norm(
        input: FloatTensor<Self>,
        residual: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        options: NormOptions,
    ) -> (Fp8Rows<Self>, FloatTensor<Self>) {
        let [input, residual, weight] =
            [input, residual, weight].map(|tensor| untracked::<B, C>(NORM, "tensors", tensor));
        let (rows, residual) = B::quantize_add_norm(input, residual, weight, options);
        (Fp8Rows::outer(rows), Self::from_inner(residual))
    }

    fn quantize_weights(weight: FloatTensor<Self>) -> (IntTensor<Self>, IntTensor<Self>) {
        B::quantize_weights(Self::inner(weight))
    }
}

impl<B: Backend, C: CheckpointStrategy> Fp8Rows<Autodiff<B, C>> {
    pub(crate) fn outer(Fp8Rows { words, scales, shape, dtype }: Fp8Rows<B>) -> Self {
        Self { words, scales: Autodiff::<B, C>::from_inner(scales), shape, dtype }
    }

    pub(crate) fn inner(self) -> Fp8Rows<B> {
        let Self { words, scales, shape, dtype } = self;
        Fp8Rows { words, scales: Autodiff::<B, C>::inner(scales), shape, dtype }
    }
}
