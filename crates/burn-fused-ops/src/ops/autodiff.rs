//! Untracked tensors pass through to the inner backend's kernels.

use crate::{Filter, FusedOps, Plan, SoftmaxOptions, check::Op, mask::MASK, softmax::SOFTMAX};
use burn::backend::{
    Autodiff, AutodiffBackend, autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::FloatTensor,
};

impl<B: FusedOps, C: CheckpointStrategy> FusedOps for Autodiff<B, C> {
    fn temperature_softmax(
        logits: FloatTensor<Self>,
        temperature: FloatTensor<Self>,
        options: SoftmaxOptions,
    ) -> FloatTensor<Self> {
        let logits = untracked::<B, C>(SOFTMAX, "logits", logits);
        let temperature = untracked::<B, C>(SOFTMAX, "temperature", temperature);
        Self::from_inner(B::temperature_softmax(logits, temperature, options))
    }

    fn top_k_top_p(
        logits: FloatTensor<Self>,
        filter: Filter<Self>,
        plan: Plan,
    ) -> FloatTensor<Self> {
        let inner = |p: FloatTensor<Self>| untracked::<B, C>(MASK, "top_p", p);
        let filter = match filter {
            Filter::TopK(k) => Filter::TopK(k),
            Filter::TopP(p) => Filter::TopP(inner(p)),
            Filter::Both(k, p) => Filter::Both(k, inner(p)),
        };
        Self::from_inner(B::top_k_top_p(untracked::<B, C>(MASK, "logits", logits), filter, plan))
    }
}

fn untracked<B: FusedOps, C: CheckpointStrategy>(
    op: Op,
    name: &str,
    tensor: FloatTensor<Autodiff<B, C>>,
) -> FloatTensor<B> {
    op.untracked(name, tensor.is_tracked());
    Autodiff::<B, C>::inner(tensor)
}
