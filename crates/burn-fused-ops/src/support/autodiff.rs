//! Passing tensors through Autodiff to the backend within, and recording how their gradients follow.

use super::{arguments::MaybeFloat, check::Op};
use burn::backend::{
    Autodiff, AutodiffBackend, Backend,
    autodiff::{
        checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
        grads::Gradients,
        ops::{Backward, NodeGuard, Ops},
    },
    tensor::FloatTensor,
};

/// For an op with no gradient.
///
/// # Panics
/// If autodiff tracks `tensor`.
pub fn untracked<B: Backend, C: CheckpointStrategy>(
    op: Op,
    name: &str,
    tensor: FloatTensor<Autodiff<B, C>>,
) -> FloatTensor<B> {
    op.untracked(name, tensor.is_tracked());
    Autodiff::<B, C>::inner(tensor)
}

/// For a tensor that is not tracked, or whose values the op does not read.
pub fn inner_maybe<B: Backend, C: CheckpointStrategy>(
    tensor: MaybeFloat<Autodiff<B, C>>,
) -> MaybeFloat<B> {
    MaybeFloat::new(tensor.get().map(Autodiff::<B, C>::inner))
}

/// `output` as the result of an op on `parents`. `gradients` takes the output's gradient to theirs.
pub fn recorded<B: Backend, C: CheckpointStrategy, const N: usize>(
    parents: [NodeGuard; N],
    output: FloatTensor<B>,
    gradients: impl FnOnce(FloatTensor<B>) -> [FloatTensor<B>; N] + Send + 'static,
) -> FloatTensor<Autodiff<B, C>> {
    Recorded::<B, N>(Box::new(gradients)).prepare::<C>(parents).compute_bound().stateless(output)
}

type Pullback<B, const N: usize> = dyn FnOnce(FloatTensor<B>) -> [FloatTensor<B>; N] + Send;

struct Recorded<B: Backend, const N: usize>(Box<Pullback<B, N>>);

impl<B: Backend, const N: usize> Backward<B, N> for Recorded<B, N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let of_parents = (self.0)(gradients.consume::<B>(&ops.node));
        for (parent, gradient) in ops.parents.into_iter().zip(of_parents) {
            if let Some(parent) = parent {
                gradients.register::<B>(parent.id, gradient);
            }
        }
    }
}

impl<B: Backend, const N: usize> std::fmt::Debug for Recorded<B, N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("FusedOp")
    }
}
