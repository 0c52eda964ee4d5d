use super::{EXPERTS, ExpertsOps, Mixture, RoutingConfig, routing::ROUTE};
use crate::{
    ops::{gemm::Fp8Layer, quantize::Fp8Rows},
    support::{
        arguments::MaybeFloat,
        autodiff::{inner_maybe, untracked},
    },
};
use burn::backend::{
    Autodiff, AutodiffBackend,
    autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::{FloatTensor, IntTensor},
};

impl<B: ExpertsOps, C: CheckpointStrategy> ExpertsOps for Autodiff<B, C> {
    fn route(
        logits: FloatTensor<Self>,
        bias: MaybeFloat<Self>,
        config: RoutingConfig,
    ) -> (IntTensor<B>, FloatTensor<Self>) {
        let (ids, weights) =
            B::route(untracked::<B, C>(ROUTE, "logits", logits), inner_maybe(bias), config);
        (ids, Self::from_inner(weights))
    }

    fn mix_experts(
        input: FloatTensor<Self>,
        gate_up: FloatTensor<Self>,
        down: FloatTensor<Self>,
        mixture: Mixture<Self>,
    ) -> FloatTensor<Self> {
        let [input, gate_up, down] =
            [input, gate_up, down].map(|tensor| untracked::<B, C>(EXPERTS, "operands", tensor));
        Self::from_inner(B::mix_experts(input, gate_up, down, mixture.inner()))
    }

    fn mix_fp8_experts(
        input: Fp8Rows<Self>,
        gate_up: Fp8Layer<Self>,
        down: Fp8Layer<Self>,
        mixture: Mixture<Self>,
    ) -> FloatTensor<Self> {
        Self::from_inner(B::mix_fp8_experts(
            input.inner(),
            gate_up.inner(),
            down.inner(),
            mixture.inner(),
        ))
    }
}

impl<B: ExpertsOps, C: CheckpointStrategy> Mixture<Autodiff<B, C>> {
    fn inner(self) -> Mixture<B> {
        let Self { ids, weights, shared, sizes, activation, options } = self;
        let inner = |tensor| untracked::<B, C>(EXPERTS, "operands", tensor);
        let (weights, shared) = (inner(weights), MaybeFloat::new(shared.get().map(inner)));
        Mixture { ids, weights, shared, sizes, activation, options }
    }
}
