use super::{
    DraftInputs, Drawn, Filter, MaybeLogprobs, SamplerInputs, SamplerState, SamplingOps,
    batch::SAMPLER, mask::MASK,
};
use crate::{
    support::{
        arguments::{MaybeFloat, MaybeInt},
        autodiff::untracked,
    },
    tune::Plan,
};
use burn::backend::{
    Autodiff, AutodiffBackend, Backend,
    autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::{FloatTensor, IntTensor},
};

impl<B: SamplingOps, C: CheckpointStrategy> SamplingOps for Autodiff<B, C> {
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

    fn sample(
        state: SamplerState<Self>,
        inputs: SamplerInputs<Self>,
    ) -> (SamplerState<Self>, Drawn<Self>) {
        let (state, drawn) = B::sample(rebound(state), inner_inputs(inputs));
        (rebound(state), outer_drawn(drawn))
    }

    fn verify(
        state: SamplerState<Self>,
        inputs: SamplerInputs<Self>,
        drafts: DraftInputs<Self>,
    ) -> (SamplerState<Self>, Drawn<Self>, IntTensor<B>) {
        let inner = |values: FloatTensor<Self>| untracked::<B, C>(SAMPLER, "probabilities", values);
        let probabilities = MaybeFloat::new(drafts.probabilities.get().map(inner));
        let [counts, end_tokens] =
            [drafts.counts, drafts.end_tokens].map(|ids| MaybeInt::new(ids.get()));
        let drafts = DraftInputs { tokens: drafts.tokens, counts, probabilities, end_tokens };
        let (state, drawn, counts) = B::verify(rebound(state), inner_inputs(inputs), drafts);
        (rebound(state), outer_drawn(drawn), counts)
    }

    fn look_up(
        state: SamplerState<Self>,
        slots: IntTensor<B>,
        most: usize,
    ) -> (SamplerState<Self>, IntTensor<B>, IntTensor<B>) {
        let (state, tokens, counts) = B::look_up(rebound(state), slots, most);
        (rebound(state), tokens, counts)
    }

    fn distribution(
        state: SamplerState<Self>,
        inputs: SamplerInputs<Self>,
        log: bool,
    ) -> (SamplerState<Self>, FloatTensor<Self>, IntTensor<B>) {
        let (state, shares, flagged) = B::distribution(rebound(state), inner_inputs(inputs), log);
        (rebound(state), Self::from_inner(shares), flagged)
    }
}

/// Autodiff has the integer tensors of the backend within.
fn rebound<A: Backend, B: Backend<IntTensorPrimitive = A::IntTensorPrimitive>>(
    SamplerState { words, config, settings }: SamplerState<A>,
) -> SamplerState<B> {
    SamplerState { words, config, settings }
}

fn inner_inputs<B: Backend, C: CheckpointStrategy>(
    inputs: SamplerInputs<Autodiff<B, C>>,
) -> SamplerInputs<B> {
    let [slots, grammar] = [inputs.slots, inputs.grammar].map(|ids| MaybeInt::new(ids.get()));
    SamplerInputs { logits: untracked::<B, C>(SAMPLER, "logits", inputs.logits), slots, grammar }
}

fn outer_drawn<B: Backend, C: CheckpointStrategy>(
    Drawn { tokens, flagged, logprobs }: Drawn<B>,
) -> Drawn<Autodiff<B, C>> {
    let logprobs = match logprobs {
        MaybeLogprobs::None => MaybeLogprobs::None,
        MaybeLogprobs::Some(token, top_tokens, top) => {
            let [token, top] = [token, top].map(Autodiff::<B, C>::from_inner);
            MaybeLogprobs::Some(token, top_tokens, top)
        }
    };
    Drawn { tokens, flagged, logprobs }
}
