use super::{
    LinearOps, LinearOptions,
    fallback::{project, project_heads},
};
use crate::support::{arguments::MaybeFloat, autodiff::inner_maybe};
use burn::backend::{
    Autodiff, AutodiffBackend, autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::FloatTensor,
};

impl<B: LinearOps, C: CheckpointStrategy> LinearOps for Autodiff<B, C> {
    fn fused_linear(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        bias: MaybeFloat<Self>,
        options: LinearOptions,
    ) -> FloatTensor<Self> {
        let is_bias_tracked = matches!(&bias, MaybeFloat::Some(bias) if bias.is_tracked());
        if input.is_tracked() || weight.is_tracked() || is_bias_tracked {
            return project::<Self>(input, weight, bias);
        }
        let [input, weight] = [input, weight].map(Self::inner);
        Self::from_inner(B::fused_linear(input, weight, inner_maybe(bias), options))
    }

    fn batched_linear(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        options: LinearOptions,
    ) -> FloatTensor<Self> {
        if input.is_tracked() || weight.is_tracked() {
            return project_heads::<Self>(input, weight);
        }
        Self::from_inner(B::batched_linear(Self::inner(input), Self::inner(weight), options))
    }
}
