//! The sampler on the host.

use super::{
    Batch, Distribution, Kept, LogprobSource, Logprobs, Sampled, SamplerConfig, Truncation,
    batch::SAMPLER,
};
use crate::support::from_host::{floats, ints};
use burn::tensor::Device;
use fused_ops_kernels::sampling::{Cause, Progress, Settings, random_bits};
use std::collections::{HashMap, HashSet};

/// A batch read back.
pub(super) struct HostBatch {
    pub device: Device,
    pub vocab: usize,
    logits: Vec<f32>,
    /// For each row of logits.
    slots: Vec<i32>,
    grammar: Option<Vec<u32>>,
}

/// A row that has a slot and a token to give.
pub(super) struct LiveRow {
    pub slot: usize,
    pub adjusted: Vec<f32>,
    pub kept: Kept,
}

/// A step's [`Logprobs`], while it fills them in.
pub(super) struct HostLogprobs {
    source: Option<LogprobSource>,
    top_n: usize,
    token: Vec<f32>,
    top_tokens: Vec<i32>,
    top: Vec<f32>,
}

pub(super) fn sample(
    config: &SamplerConfig,
    settings: &[Settings],
    progress: &mut [Progress],
    batch: Batch,
) -> Sampled {
    let batch = HostBatch::read(batch, 1);
    let rows = batch.slots.len();
    let (mut tokens, mut flagged) = (vec![0; rows], vec![0; rows]);
    let mut logprobs = HostLogprobs::new(config, rows);
    for row in 0..rows {
        match batch.live_row(row, settings, progress) {
            Ok(live) => {
                let (settings, progress) = (&settings[live.slot], &mut progress[live.slot]);
                let token =
                    live.kept.draw(&live.adjusted, random_bits(settings.seed, progress.step));
                advance(progress, token, settings, config.history);
                tokens[row] = token as i32;
                logprobs.record(&batch, row, &live, token);
            }
            Err(cause) => flagged[row] = batch.flag(row, config.flag(cause)),
        }
    }
    let device = &batch.device;
    Sampled {
        tokens: ints(tokens, [rows], device),
        flagged: ints(flagged, [rows], device),
        logprobs: logprobs.upload(device),
    }
}

impl HostLogprobs {
    pub fn new(config: &SamplerConfig, rows: usize) -> Self {
        let (source, top_n) = (config.logprobs, config.top_n);
        let (top_tokens, top) = (vec![-1; rows * top_n], vec![f32::NEG_INFINITY; rows * top_n]);
        Self { source, top_n, token: vec![f32::NAN; rows], top_tokens, top }
    }

    pub fn record(&mut self, batch: &HostBatch, row: usize, live: &LiveRow, token: u32) {
        let (logits, kept) = match self.source {
            None => return,
            Some(LogprobSource::Final) => (&live.adjusted[..], Some(live.kept)),
            Some(LogprobSource::Unmodified) => {
                (batch.row(row), Kept::find(batch.row(row), Truncation::NONE))
            }
        };
        let Some(kept) = kept else { return };
        let logprob = |token: u32| kept.logprob(token, logits[token as usize]);
        self.token[row] = logprob(token);
        for (at, token) in (row * self.top_n..).zip(kept.best(logits, self.top_n)) {
            (self.top_tokens[at], self.top[at]) = (token as i32, logprob(token));
        }
    }

    pub fn upload(self, device: &Device) -> Option<Logprobs> {
        let shape @ [rows, _] = [self.token.len(), self.top_n];
        self.source.map(|_| Logprobs {
            token: floats(self.token, [rows], device),
            top_tokens: ints(self.top_tokens, shape, device),
            top: floats(self.top, shape, device),
        })
    }
}

pub(super) fn distribution(
    settings: &[Settings],
    progress: &[Progress],
    batch: Batch,
    log: bool,
) -> Distribution {
    let batch = HostBatch::read(batch, 1);
    let rows = batch.slots.len();
    let mut flagged: Vec<i32> = (0..rows).map(|row| batch.flag(row, 1)).collect();
    let mut values = vec![f32::NAN; batch.logits.len()];
    for (row, values) in values.chunks_mut(batch.vocab).enumerate() {
        if let Ok(LiveRow { adjusted, kept, .. }) = batch.live_row(row, settings, progress) {
            values.copy_from_slice(&adjusted);
            kept.write_shares(values, log);
            flagged[row] = 0;
        }
    }
    Distribution {
        values: floats(values, [rows, batch.vocab], &batch.device),
        flagged: ints(flagged, [rows], &batch.device),
    }
}

impl HostBatch {
    /// Each of its slots serves `positions` rows.
    pub fn read(Batch { logits, slots, grammar }: Batch, positions: usize) -> Self {
        let [rows, vocab] = logits.dims();
        let slots: Vec<i32> = slots.map_or_else(
            || (0..(rows / positions) as i32).collect(),
            |slots| SAMPLER.accept(slots.try_into_vec_as()),
        );
        Self {
            device: logits.device(),
            vocab,
            logits: SAMPLER.accept(logits.try_into_vec_as()),
            slots: slots
                .into_iter()
                .flat_map(|slot| std::iter::repeat_n(slot, positions))
                .collect(),
            grammar: grammar
                .map(|words| bytemuck::pod_collect_to_vec(words.into_data().as_bytes())),
        }
    }

    /// A padding row is never flagged.
    pub fn flag(&self, row: usize, flag: i32) -> i32 {
        if self.slots[row] == -1 { 0 } else { flag }
    }

    fn row(&self, row: usize) -> &[f32] {
        &self.logits[row * self.vocab..][..self.vocab]
    }

    pub fn live_row(
        &self,
        row: usize,
        settings: &[Settings],
        progress: &[Progress],
    ) -> Result<LiveRow, Cause> {
        let slot = usize::try_from(self.slots[row]).map_err(|_| Cause::SlotOutOfRange)?;
        let settings = settings.get(slot).ok_or(Cause::SlotOutOfRange)?;
        if progress[slot].overflowed {
            return Err(Cause::HistoryOverflowed);
        }
        let mut adjusted = self.row(row).to_vec();
        for (&token, &bias) in &settings.bias {
            let logit = &mut adjusted[token as usize];
            *logit = if bias == f32::NEG_INFINITY { bias } else { *logit + bias };
        }
        if let Some(grammar) = &self.grammar {
            let words = &grammar[row * self.vocab.div_ceil(32)..];
            for (token, logit) in adjusted.iter_mut().enumerate() {
                if words[token / 32] >> (token % 32) & 1 == 0 {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        penalise(&mut adjusted, settings, &progress[slot]);
        let Settings { temperature, min_p, top_k, top_p, .. } = *settings;
        let truncation = Truncation { temperature, min_p, top_k: top_k as usize, top_p };
        match Kept::find(&adjusted, truncation) {
            Some(kept) => Ok(LiveRow { slot, adjusted, kept }),
            None if adjusted.iter().any(|logit| logit.is_nan()) => Err(Cause::Nan),
            None => Err(Cause::NoTokenLeft),
        }
    }
}

fn penalise(logits: &mut [f32], settings: &Settings, Progress { prompt, output, .. }: &Progress) {
    let recent: HashSet<&u32> =
        prompt.iter().chain(output).rev().take(settings.window as usize).collect();
    for &token in recent {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = if *logit > 0.0 {
                *logit / settings.repetition
            } else {
                *logit * settings.repetition
            };
        }
    }
    let mut counts = HashMap::<u32, f32>::new();
    for &token in output {
        *counts.entry(token).or_default() += 1.0;
    }
    for (token, count) in counts {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit -= settings.frequency * count + settings.presence;
        }
    }
}

/// Adds a drawn token to a history of `capacity`, as the kernels do.
pub fn advance(progress: &mut Progress, token: u32, settings: &Settings, capacity: usize) {
    let Progress { step, prompt, output, overflowed } = progress;
    *step = step.wrapping_add(1);
    output.push(token);
    if prompt.len() + output.len() > capacity {
        *overflowed |=
            if prompt.is_empty() { settings.needs_output() } else { settings.needs_prompt() };
        if prompt.is_empty() { output } else { prompt }.remove(0);
    }
}
