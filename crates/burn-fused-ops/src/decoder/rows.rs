//! The rows of a decoder on the device, where a step advances them.

use super::{DECODER, DecodeModel, DecodeStep, DecoderConfig};
use crate::{Batch, Error, KvCache, Logprobs, Pages, Sampler, from_host::ints, state::State};
use burn::tensor::{Device, Int, Tensor};

/// The token and the position of a row with no sequence, and a page that is not there.
pub const NONE: i32 = -1;

#[derive(Debug)]
pub struct DeviceRows {
    config: DecoderConfig,
    has_autodiff: bool,
    pub sampler: Sampler,
    pub tokens: State,
    pub positions: State,
    pub table: State,
    pub grammars: Option<State>,
    /// Each row's number, which is its sampler slot.
    numbers: Tensor<1, Int>,
    /// Of the last step. A replay writes them again.
    pub logprobs: Option<Logprobs>,
}

impl DeviceRows {
    pub fn new(config: DecoderConfig, device: &Device) -> Result<Self, Error> {
        let (has_autodiff, device) = (device.is_autodiff(), &device.clone().without_autodiff());
        let (sampler, rows) = (Sampler::new(config.sampler, device)?, config.sampler.slots);
        let all_ones = |width: usize| {
            State::new(DECODER, ints(vec![NONE; rows * width], [rows * width], device))
        };
        Ok(Self {
            config,
            has_autodiff,
            sampler,
            tokens: all_ones(1),
            positions: all_ones(1),
            table: all_ones(config.max_pages),
            grammars: config.grammars.then(|| all_ones(config.sampler.vocab.div_ceil(32))),
            numbers: ints((0..rows as i32).collect(), [rows], device),
            logprobs: None,
        })
    }

    /// One step. It changes nothing of an idle row.
    pub fn advance(&mut self, model: &impl DecodeModel, caches: &mut [KvCache]) {
        let DecoderConfig { max_pages, page_size, sampler, .. } = self.config;
        let (rows, page_size) = (sampler.slots, page_size as i32);
        let (stored, table) = (self.positions.view(), self.table.view().reshape([rows, max_pages]));
        let (is_idle, positions) = (stored.clone().lower_elem(0), stored.clone().clamp_min(0));
        let lengths = stored + 1;
        let columns = (positions.clone() / page_size).reshape([rows, 1]);
        let pages = table.clone().gather(1, columns).reshape([rows]);
        let slots =
            (pages * page_size + positions.clone() % page_size).mask_fill(is_idle.clone(), NONE);
        let step = DecodeStep {
            tokens: lent(self.tokens.view().clamp_min(0), self.has_autodiff),
            positions: lent(positions, self.has_autodiff),
            slots: lent(slots, self.has_autodiff),
            pages: Pages::new(
                lent(table, self.has_autodiff),
                lent(lengths.clone(), self.has_autodiff),
            ),
        };
        let sampler_slots = self.numbers.clone().mask_fill(is_idle.clone(), NONE);

        let logits = model.decode(&step, caches).without_autodiff();
        drop(step);
        let grammar = self
            .grammars
            .as_mut()
            .map(|words| words.view().reshape([rows, sampler.vocab.div_ceil(32)]));
        let sampled = self.sampler.sample(Batch { logits, slots: Some(sampler_slots), grammar });
        let stops = is_idle.bool_or(sampled.flagged.greater_elem(0));
        let [tokens, positions] =
            [sampled.tokens, lengths].map(|next| next.mask_fill(stops.clone(), NONE));
        self.tokens.write(0, tokens);
        self.positions.write(0, positions);
        self.logprobs = sampled.logprobs;
    }
}

fn lent<const D: usize>(tensor: Tensor<D, Int>, has_autodiff: bool) -> Tensor<D, Int> {
    if has_autodiff { tensor.autodiff() } else { tensor }
}
