//! The sampler's slots on a device that runs kernels.

use super::{
    Batch, Distribution, DraftInputs, Drafts, Logprobs, MaybeLogprobs, Sampled, SamplerConfig,
    SamplerInputs, SamplerState, SamplingOps, Verified,
    batch::SAMPLER,
    tune::{SamplerProblem, require_selection},
};
use crate::{
    support::{
        arguments::{MaybeFloat, MaybeInt},
        error::{Error, require_buffer},
        state::State,
    },
    tune::Plan,
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Int, Tensor},
};
use fused_ops_kernels::sampling::{Progress, Settings};
use std::sync::Arc;

#[derive(Debug)]
pub(super) struct DeviceSlots {
    config: SamplerConfig,
    pub state: State,
}

impl DeviceSlots {
    pub fn new(
        config: SamplerConfig,
        settings: &[Settings],
        device: &Device,
    ) -> Result<Self, Error> {
        require_selection(config, device)?;
        require_buffer(config.layout().words(), DType::I32, device)?;
        Ok(Self { config, state: State::new(SAMPLER, config.encode(settings), device)? })
    }

    pub fn load(
        &mut self,
        slot: usize,
        settings: &Settings,
        progress: &Progress,
    ) -> Result<(), Error> {
        let layout = self.config.layout();
        let words = bytemuck::cast_vec(layout.encode(settings, progress));
        // The load would hide the failure of an earlier step.
        self.state.check()?;
        self.state.load(slot * layout.slot_words(), words)
    }

    pub fn progress(&mut self, slot: usize) -> Result<Progress, Error> {
        let layout = self.config.layout();
        Ok(layout.decode(&self.state.read(slot * layout.slot_words(), layout.slot_words())?))
    }

    #[track_caller]
    pub fn sample(&mut self, batch: Batch, settings: &Arc<Vec<Settings>>, plan: Plan) -> Sampled {
        let (state, inputs) = self.arguments(batch, settings, plan);
        let (state, drawn) = Dispatch::sample(state, inputs);
        self.state.restore(Tensor::from_dispatch(state.words));
        Sampled {
            tokens: Tensor::from_dispatch(drawn.tokens),
            flagged: Tensor::from_dispatch(drawn.flagged),
            logprobs: tensors(drawn.logprobs),
        }
    }

    #[track_caller]
    pub fn verify(
        &mut self,
        batch: Batch,
        drafts: Drafts,
        settings: &Arc<Vec<Settings>>,
    ) -> Verified {
        let forked_words = batch.logits.dims()[0] * self.config.layout().slot_words();
        SAMPLER.buffer(forked_words, DType::I32, self.state.device());
        let drafts = DraftInputs {
            tokens: drafts.tokens.into_dispatch(),
            counts: MaybeInt::of(drafts.counts),
            probabilities: MaybeFloat::of(drafts.probabilities),
            end_tokens: MaybeInt::of(drafts.end_tokens),
        };
        let (state, inputs) = self.arguments(batch, settings, self.config.plan);
        let (state, drawn, counts) = Dispatch::verify(state, inputs, drafts);
        self.state.restore(Tensor::from_dispatch(state.words));
        Verified {
            tokens: Tensor::from_dispatch(drawn.tokens),
            counts: Tensor::from_dispatch(counts),
            flagged: Tensor::from_dispatch(drawn.flagged),
            logprobs: tensors(drawn.logprobs),
        }
    }

    pub fn look_up(
        &mut self,
        slots: Tensor<1, Int>,
        most: usize,
        settings: &Arc<Vec<Settings>>,
    ) -> (Tensor<2, Int>, Tensor<1, Int>) {
        let words = self.state.lend().into_dispatch();
        let state = SamplerState { words, config: self.config, settings: settings.clone() };
        let (state, tokens, counts) = Dispatch::look_up(state, slots.into_dispatch(), most);
        self.state.restore(Tensor::from_dispatch(state.words));
        (Tensor::from_dispatch(tokens), Tensor::from_dispatch(counts))
    }

    #[track_caller]
    pub fn distribution(
        &mut self,
        batch: Batch,
        settings: &Arc<Vec<Settings>>,
        log: bool,
    ) -> Distribution {
        SAMPLER.buffer(batch.logits.shape().num_elements(), DType::F32, self.state.device());
        let (state, inputs) = self.arguments(batch, settings, self.config.plan);
        let (state, values, flagged) = Dispatch::distribution(state, inputs, log);
        self.state.restore(Tensor::from_dispatch(state.words));
        Distribution {
            values: Tensor::from_dispatch(values),
            flagged: Tensor::from_dispatch(flagged),
        }
    }

    #[track_caller]
    fn arguments(
        &mut self,
        batch: Batch,
        settings: &Arc<Vec<Settings>>,
        plan: Plan,
    ) -> (SamplerState<Dispatch>, SamplerInputs<Dispatch>) {
        let Batch { logits, slots, grammar } = batch;
        let problem = SamplerProblem { config: self.config, dtype: logits.dtype() };
        let plan = SAMPLER.accept(plan.resolve(&problem, logits.dims()[0], self.state.device()));
        let (config, settings) = (self.config.with_plan(plan), settings.clone());
        let (slots, grammar) = (MaybeInt::of(slots), MaybeInt::of(grammar));
        let inputs = SamplerInputs { logits: logits.into_dispatch(), slots, grammar };
        (SamplerState { words: self.state.lend().into_dispatch(), config, settings }, inputs)
    }
}

fn tensors(logprobs: MaybeLogprobs<Dispatch>) -> Option<Logprobs> {
    let MaybeLogprobs::Some(token, top_tokens, top) = logprobs else { return None };
    Some(Logprobs {
        token: Tensor::from_dispatch(token),
        top_tokens: Tensor::from_dispatch(top_tokens),
        top: Tensor::from_dispatch(top),
    })
}
