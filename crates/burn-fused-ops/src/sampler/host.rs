//! The sampler on the host.

use super::{Batch, Distribution, LogprobSource, Logprobs, Sampled, SamplerConfig, batch::SAMPLER};
use crate::{
    from_host::{floats, ints},
    host::{Kept, Truncation},
};
use burn::tensor::Device;
use fused_ops_kernels::sampler::{Progress, Settings, random_bits};
use std::collections::{HashMap, HashSet};

const UNMODIFIED: Truncation = Truncation { temperature: 1.0, min_p: 0.0, top_k: 0, top_p: 1.0 };

/// A batch read back.
struct HostBatch {
    device: Device,
    vocab: usize,
    logits: Vec<f32>,
    slots: Vec<i32>,
    grammar: Option<Vec<u32>>,
}

/// A row that has a slot and a token to give.
struct LiveRow {
    slot: usize,
    adjusted: Vec<f32>,
    kept: Kept,
}

pub(super) fn sample(
    config: &SamplerConfig,
    settings: &[Settings],
    progress: &mut [Progress],
    batch: Batch,
) -> Sampled {
    let batch = HostBatch::read(batch);
    let (rows, top_n) = (batch.slots.len(), config.top_n);
    let (mut tokens, mut flagged) = (vec![0; rows], batch.not_padding());
    let mut token_logprobs = vec![f32::NAN; rows];
    let (mut top_tokens, mut top) = (vec![-1; rows * top_n], vec![f32::NEG_INFINITY; rows * top_n]);

    for row in 0..rows {
        let Some(LiveRow { slot, adjusted, kept }) = batch.live_row(row, settings, progress) else {
            continue;
        };
        let token = kept.draw(&adjusted, random_bits(settings[slot].seed, progress[slot].step));
        advance(&mut progress[slot], token, config.history);
        (tokens[row], flagged[row]) = (token as i32, 0);

        let (logits, kept) = match config.logprobs {
            None => continue,
            Some(LogprobSource::Final) => (&adjusted[..], Some(kept)),
            Some(LogprobSource::Unmodified) => {
                (batch.row(row), Kept::find(batch.row(row), UNMODIFIED))
            }
        };
        let Some(kept) = kept else { continue };
        let logprob = |token: u32| kept.logprob(token, logits[token as usize]);
        token_logprobs[row] = logprob(token);
        for (at, token) in (row * top_n..).zip(kept.best(logits, top_n)) {
            (top_tokens[at], top[at]) = (token as i32, logprob(token));
        }
    }

    let device = &batch.device;
    let logprobs = config.logprobs.map(|_| Logprobs {
        token: floats(token_logprobs, [rows], device),
        top_tokens: ints(top_tokens, [rows, top_n], device),
        top: floats(top, [rows, top_n], device),
    });
    Sampled {
        tokens: ints(tokens, [rows], device),
        flagged: ints(flagged, [rows], device),
        logprobs,
    }
}

pub(super) fn distribution(
    settings: &[Settings],
    progress: &[Progress],
    batch: Batch,
    log: bool,
) -> Distribution {
    let batch = HostBatch::read(batch);
    let (rows, mut flagged) = (batch.slots.len(), batch.not_padding());
    let mut values = vec![f32::NAN; batch.logits.len()];
    for (row, values) in values.chunks_mut(batch.vocab).enumerate() {
        if let Some(LiveRow { adjusted, kept, .. }) = batch.live_row(row, settings, progress) {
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
    fn read(Batch { logits, slots, grammar }: Batch) -> Self {
        let [rows, vocab] = logits.dims();
        Self {
            device: logits.device(),
            vocab,
            logits: SAMPLER.accept(logits.try_into_vec_as()),
            slots: slots.map_or_else(
                || (0..rows as i32).collect(),
                |slots| SAMPLER.accept(slots.try_into_vec_as()),
            ),
            grammar: grammar
                .map(|words| bytemuck::pod_collect_to_vec(words.into_data().as_bytes())),
        }
    }

    fn not_padding(&self) -> Vec<i32> {
        self.slots.iter().map(|&slot| i32::from(slot != -1)).collect()
    }

    fn row(&self, row: usize) -> &[f32] {
        &self.logits[row * self.vocab..][..self.vocab]
    }

    fn live_row(
        &self,
        row: usize,
        settings: &[Settings],
        progress: &[Progress],
    ) -> Option<LiveRow> {
        let slot = usize::try_from(self.slots[row]).ok()?;
        let settings = settings.get(slot)?;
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
        let kept =
            Kept::find(&adjusted, Truncation { temperature, min_p, top_k: top_k as usize, top_p })?;
        Some(LiveRow { slot, adjusted, kept })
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

fn advance(Progress { step, prompt, output }: &mut Progress, token: u32, capacity: usize) {
    *step = step.wrapping_add(1);
    output.push(token);
    if prompt.len() + output.len() > capacity {
        if prompt.is_empty() { output } else { prompt }.remove(0);
    }
}
