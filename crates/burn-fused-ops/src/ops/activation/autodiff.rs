use super::{Activation, FusedActivationOps};
use crate::support::{
    arguments::MaybeFloat,
    autodiff::{inner_maybe, recorded},
};
use burn::backend::{
    Autodiff, AutodiffBackend, autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::FloatTensor,
};

impl<B: FusedActivationOps, C: CheckpointStrategy> FusedActivationOps for Autodiff<B, C> {
    fn activate(
        input: FloatTensor<Self>,
        output: MaybeFloat<Self>,
        activation: Activation,
    ) -> FloatTensor<Self> {
        if input.is_tracked() {
            let (input, node) = input.into_parts();
            let output = B::activate(input.clone(), MaybeFloat::None, activation);
            let gradients = move |gradient| [B::activate_backward(input, gradient, activation)];
            return recorded::<B, C, 1>([node], output, gradients);
        }
        Self::from_inner(B::activate(Self::inner(input), inner_maybe(output), activation))
    }
}
