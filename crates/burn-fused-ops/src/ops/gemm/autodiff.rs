use super::{Fp8Layer, GemmOps, GemmOptions};
use crate::{ops::quantize::Fp8Rows, support::arguments::MaybeInt, tune::Plan};
use burn::backend::{
    Autodiff, AutodiffBackend, Backend, autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::FloatTensor,
};

impl<B: GemmOps, C: CheckpointStrategy> GemmOps for Autodiff<B, C> {
    fn fp8_gemm(
        input: Fp8Rows<Self>,
        layer: Fp8Layer<Self>,
        options: GemmOptions,
    ) -> FloatTensor<Self> {
        Self::from_inner(B::fp8_gemm(input.inner(), layer.inner(), options))
    }

    fn gated_fp8_gemm(input: Fp8Rows<Self>, layer: Fp8Layer<Self>, plan: Plan) -> Fp8Rows<Self> {
        Fp8Rows::outer(B::gated_fp8_gemm(input.inner(), layer.inner(), plan))
    }
}

impl<B: Backend, C: CheckpointStrategy> Fp8Layer<Autodiff<B, C>> {
    pub(crate) fn inner(self) -> Fp8Layer<B> {
        let Self { words, scales, bias, dims } = self;
        Fp8Layer { words, scales, bias: MaybeInt::new(bias.get()), dims }
    }
}
