//! Host loops. Burn's own ops could rank a row only by sorting it, and have no seeded draw for a row.

use super::{
    Batch, DraftInputs, Drafts, Drawn, Filter, Kept, Logprobs, MaybeLogprobs, SamplerInputs,
    SamplerState, SamplingOps, Truncation, host, host_speculation,
};
use crate::{
    support::{
        flex::{FlexTensor, rewrite_rows, row_setting, values},
        from_host::flat,
    },
    tune::Plan,
};
use burn::{
    backend::Flex,
    tensor::{Int, Tensor},
};
use fused_ops_kernels::sampling::Progress;

impl SamplingOps for Flex {
    fn top_k_top_p(logits: FlexTensor, filter: Filter<Self>, _: Plan) -> FlexTensor {
        let (top_k, top_p) = filter.into_parts();
        let (top_k, top_p) = (row_setting::<i32>(top_k, 0), row_setting::<f32>(top_p, 1.0));
        rewrite_rows(logits, |row, logits| {
            let (top_k, top_p) = (top_k(row).max(0) as usize, top_p(row));
            let Some(kept) = Kept::find(logits, Truncation { top_k, top_p, ..Truncation::NONE })
            else {
                return;
            };
            for (token, logit) in (0..).zip(logits) {
                if !kept.holds(token, *logit) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        })
    }

    fn sample(
        mut state: SamplerState<Self>,
        inputs: SamplerInputs<Self>,
    ) -> (SamplerState<Self>, Drawn<Self>) {
        let mut progress = decoded(&state);
        let sampled = host::sample(&state.config, &state.settings, &mut progress, batch(inputs));
        store(&mut state, &progress);
        (state, drawn(sampled.tokens, sampled.flagged, sampled.logprobs))
    }

    fn verify(
        mut state: SamplerState<Self>,
        inputs: SamplerInputs<Self>,
        drafts: DraftInputs<Self>,
    ) -> (SamplerState<Self>, Drawn<Self>, FlexTensor) {
        let drafts = Drafts {
            tokens: Tensor::from_primitive::<Self>(drafts.tokens),
            counts: drafts.counts.get().map(Tensor::from_primitive::<Self>),
            probabilities: drafts.probabilities.get().map(Tensor::from_primitive::<Self>),
            end_tokens: drafts.end_tokens.get().map(Tensor::from_primitive::<Self>),
        };
        let mut progress = decoded(&state);
        let verified = host_speculation::verify(
            &state.config,
            &state.settings,
            &mut progress,
            batch(inputs),
            drafts,
        );
        store(&mut state, &progress);
        let counts = FlexTensor::from_data(verified.counts.into_data());
        (state, drawn(verified.tokens, verified.flagged, verified.logprobs), counts)
    }

    fn look_up(
        state: SamplerState<Self>,
        slots: FlexTensor,
        most: usize,
    ) -> (SamplerState<Self>, FlexTensor, FlexTensor) {
        let slots = Tensor::from_primitive::<Self>(slots);
        let (tokens, counts) =
            host_speculation::look_up(&state.config, &decoded(&state), slots, most);
        let [tokens, counts] = [tokens.into_data(), counts.into_data()].map(FlexTensor::from_data);
        (state, tokens, counts)
    }

    fn distribution(
        state: SamplerState<Self>,
        inputs: SamplerInputs<Self>,
        log: bool,
    ) -> (SamplerState<Self>, FlexTensor, FlexTensor) {
        let found = host::distribution(&state.settings, &decoded(&state), batch(inputs), log);
        let [shares, flagged] =
            [found.values.into_data(), found.flagged.into_data()].map(FlexTensor::from_data);
        (state, shares, flagged)
    }
}

fn decoded(state: &SamplerState<Flex>) -> Vec<Progress> {
    let (layout, words) = (state.config.layout(), values::<i32>(state.words.clone()));
    words
        .chunks(layout.slot_words())
        .map(|slot| layout.decode(bytemuck::cast_slice(slot)))
        .collect()
}

fn store(state: &mut SamplerState<Flex>, progress: &[Progress]) {
    let (layout, slots) = (state.config.layout(), state.settings.iter().zip(progress));
    let words = slots.flat_map(|(settings, progress)| layout.encode(settings, progress));
    state.words = FlexTensor::from_data(flat(bytemuck::cast_vec::<u32, i32>(words.collect())));
}

fn drawn<const D: usize>(
    tokens: Tensor<D, Int>,
    flagged: Tensor<1, Int>,
    logprobs: Option<Logprobs>,
) -> Drawn<Flex> {
    let logprobs = logprobs.map_or(MaybeLogprobs::None, |Logprobs { token, top_tokens, top }| {
        let [token, top] = [token.into_data(), top.into_data()].map(FlexTensor::from_data);
        MaybeLogprobs::Some(token, FlexTensor::from_data(top_tokens.into_data()), top)
    });
    let [tokens, flagged] = [tokens.into_data(), flagged.into_data()].map(FlexTensor::from_data);
    Drawn { tokens, flagged, logprobs }
}

fn batch(SamplerInputs { logits, slots, grammar }: SamplerInputs<Flex>) -> Batch {
    Batch {
        logits: Tensor::from_primitive::<Flex>(logits),
        slots: slots.get().map(Tensor::from_primitive::<Flex>),
        grammar: grammar.get().map(Tensor::from_primitive::<Flex>),
    }
}
