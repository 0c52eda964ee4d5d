use super::{
    LinearOps, LinearOptions,
    fallback::{project, project_heads},
};
use crate::{
    ops::activation::{Activation, FusedActivationOps},
    support::{arguments::MaybeFloat, autodiff::inner_maybe},
};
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

    fn gated_linear(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        activation: Activation,
        options: LinearOptions,
    ) -> FloatTensor<Self> {
        if input.is_tracked() || weight.is_tracked() {
            let both = project::<Self>(input, weight, MaybeFloat::None);
            return Self::activate(both, MaybeFloat::None, activation);
        }
        let [input, weight] = [input, weight].map(Self::inner);
        Self::from_inner(B::gated_linear(input, weight, activation, options))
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
