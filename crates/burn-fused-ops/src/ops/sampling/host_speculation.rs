//! Verification and prompt lookup on the host.

use super::{
    Batch, Drafts, SamplerConfig, Verified, advance,
    batch::SAMPLER,
    host::{HostBatch, HostLogprobs, LiveRow},
    kept::uniform,
};
use crate::support::from_host::ints;
use burn::tensor::{Int, Tensor};
use fused_ops_kernels::sampling::{
    Cause, MAX_NGRAM, Progress, Settings, random_bits, verification_bits,
};

/// [`Drafts`] read back.
struct HostDrafts {
    most: usize,
    tokens: Vec<i32>,
    counts: Vec<i32>,
    probabilities: Option<Vec<f32>>,
    end_tokens: Vec<i32>,
}

#[derive(Clone, Copy)]
struct Draft<'a> {
    token: u32,
    probabilities: Option<&'a [f32]>,
}

pub(super) fn verify(
    config: &SamplerConfig,
    settings: &[Settings],
    progress: &mut [Progress],
    batch: Batch,
    drafts: Drafts,
) -> Verified {
    let ([rows, most], drafts) = (drafts.tokens.dims(), HostDrafts::read(drafts));
    let (positions, batch) = (most + 1, HostBatch::read(batch, most + 1));
    let (mut tokens, mut counts, mut flagged) =
        (vec![-1; rows * positions], vec![0; rows], vec![0; rows]);
    let mut logprobs = HostLogprobs::new(config, rows * positions);
    for (row, count) in counts.iter_mut().enumerate() {
        let mut emit = || {
            let chain = drafts.chain(row, batch.vocab).ok_or(Cause::BadDraft)?;
            for (index, draft) in (row * positions..).zip(chain.into_iter().map(Some).chain([None]))
            {
                let live = batch.live_row(index, settings, progress)?;
                let (settings, progress) = (&settings[live.slot], &mut progress[live.slot]);
                let (token, is_accepted) = decide(&live, draft, settings.seed, progress.step);
                advance(progress, token, settings, config.history);
                logprobs.record(&batch, index, &live, token);
                (tokens[index], *count) = (token as i32, *count + 1);
                if !is_accepted || drafts.end_tokens.contains(&(token as i32)) {
                    break;
                }
            }
            Ok(())
        };
        // A later position is the first of the next step, which flags it then.
        if let (Err(cause), 0) = (emit(), *count) {
            flagged[row] = batch.flag(row * positions, config.flag(cause));
        }
    }
    let device = &batch.device;
    Verified {
        tokens: ints(tokens, [rows, positions], device),
        counts: ints(counts, [rows], device),
        flagged: ints(flagged, [rows], device),
        logprobs: logprobs.upload(device),
    }
}

/// A position's token, and whether its draft was accepted.
fn decide(live: &LiveRow, draft: Option<Draft<'_>>, seed: u64, step: u32) -> (u32, bool) {
    let drawn = live.kept.draw(&live.adjusted, random_bits(seed, step));
    let Some(Draft { token, probabilities: Some(drafter) }) = draft else {
        return (drawn, draft.is_some_and(|draft| draft.token == drawn));
    };
    let mut target = live.adjusted.clone();
    live.kept.write_shares(&mut target, false);
    let [acceptance, replacement] = verification_bits(seed, step).map(uniform);
    if acceptance * f64::from(drafter[token as usize]) < f64::from(target[token as usize]) {
        return (token, true);
    }
    let residual = target.iter().zip(drafter).map(|(&p, &q)| f64::from((p - q).max(0.0).min(p)));
    let mut left = replacement * residual.clone().sum::<f64>();
    let found = (0..).zip(residual).filter(|&(_, mass)| mass > 0.0).take_while(|&(_, mass)| {
        let has_started = left >= 0.0;
        left -= mass;
        has_started
    });
    // Rounding may have left no residual.
    (found.last().map_or(drawn, |(token, _)| token), false)
}

impl HostDrafts {
    fn read(Drafts { tokens, counts, probabilities, end_tokens }: Drafts) -> Self {
        let [rows, most] = tokens.dims();
        let words = |values: Tensor<1, Int>| SAMPLER.accept(values.try_into_vec_as());
        Self {
            most,
            tokens: SAMPLER.accept(tokens.try_into_vec_as()),
            counts: counts.map_or(vec![most as i32; rows], words),
            probabilities: probabilities.map(|values| SAMPLER.accept(values.try_into_vec_as())),
            end_tokens: end_tokens.map_or(Vec::new(), words),
        }
    }

    /// `None` if any part of it is out of range.
    fn chain(&self, row: usize, vocab: usize) -> Option<Vec<Draft<'_>>> {
        let count = usize::try_from(self.counts[row]).ok().filter(|&count| count <= self.most)?;
        let draft = |index: usize| {
            let token = usize::try_from(self.tokens[index]).ok().filter(|&token| token < vocab)?;
            let probabilities =
                self.probabilities.as_ref().map(|all| &all[index * vocab..][..vocab]);
            let is_valid =
                probabilities.is_none_or(|own| (0.0..f32::INFINITY).contains(&own[token]));
            is_valid.then_some(Draft { token: token as u32, probabilities })
        };
        (row * self.most..).take(count).map(draft).collect()
    }
}

/// The tokens and their counts.
pub(super) fn look_up(
    config: &SamplerConfig,
    progress: &[Progress],
    slots: Tensor<1, Int>,
    most: usize,
) -> (Tensor<2, Int>, Tensor<1, Int>) {
    let ([rows], device) = (slots.dims(), slots.device());
    let (mut tokens, mut counts) = (vec![-1; rows * most], vec![0; rows]);
    for (row, slot) in SAMPLER.accept(slots.try_into_vec_as::<i32>()).into_iter().enumerate() {
        let Some(slot) = usize::try_from(slot).ok().and_then(|slot| progress.get(slot)) else {
            continue;
        };
        let history = [&slot.prompt[..], &slot.output].concat();
        let matched = |end: usize| {
            let pairs = history[..end].iter().rev().zip(history.iter().rev()).take(MAX_NGRAM);
            (pairs.take_while(|(earlier, last)| earlier == last).count(), end)
        };
        let Some((1.., end)) = (1..history.len()).map(matched).max() else { continue };
        let found =
            history[end..].iter().cycle().take_while(|&&token| (token as usize) < config.vocab);
        for (draft, &token) in tokens[row * most..][..most].iter_mut().zip(found) {
            (*draft, counts[row]) = (token as i32, counts[row] + 1);
        }
    }
    (ints(tokens, [rows, most], &device), ints(counts, [rows], &device))
}
