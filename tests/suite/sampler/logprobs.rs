//! Logprobs, and the lists of the best tokens.

use super::*;
use burn_fused_ops::{Batch, LogprobSource, Logprobs};

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        the_top_n_of_tied_rows_are_their_lowest_ids,
        unmodified_logprobs_ignore_every_stage,
        logprobs_need_no_top_n,
    );
}

pub struct HostLogprobs {
    drawn: Vec<f32>,
    top_tokens: Vec<i32>,
    top: Vec<f32>,
}

impl HostLogprobs {
    pub fn read(Logprobs { token, top_tokens, top, .. }: Logprobs) -> Self {
        Self {
            drawn: read(token).remove(0),
            top_tokens: read_ints(top_tokens),
            top: top.try_into_vec_as().unwrap(),
        }
    }

    /// `want` has every token's logprob, and `best` the kept tokens in order.
    pub fn assert_row(&self, row: usize, token: usize, want: &[f64], best: &[u32], context: &str) {
        assert_logprob(self.drawn[row], want[token], context);
        self.assert_list(row, want, best, context);
    }

    pub fn assert_unmodified(&self, row: usize, token: usize, logits: &[f32], context: &str) {
        let Some(all) = Selection::new(logits, Filters::OFF) else {
            assert!(self.drawn[row].is_nan(), "{context}");
            return self.assert_list(row, &[], &[], context);
        };
        self.assert_row(row, token, &all.logprobs(all.kept), &all.ranking[..all.kept], context);
    }

    fn assert_list(&self, row: usize, want: &[f64], best: &[u32], context: &str) {
        let top_n = self.top_tokens.len() / self.drawn.len();
        for place in 0..top_n {
            let (token, logprob) = best
                .get(place)
                .map_or((-1, f64::NEG_INFINITY), |&token| (token as i32, want[token as usize]));
            assert_eq!(self.top_tokens[row * top_n + place], token, "{context}");
            assert_logprob(self.top[row * top_n + place], logprob, context);
        }
    }
}

/// Takes a step with unmodified logprobs, checks those of the rows that drew, and returns the tokens.
pub fn assert_unmodified_step(
    config: SamplerConfig,
    requests: &[Request],
    batch: Batch,
    rows: &[Vec<f32>],
    context: &str,
) -> Vec<i32> {
    let config = config.with_logprobs(LogprobSource::Unmodified);
    let sampled = sampler_with(config, requests, &batch.logits.device()).sample(batch);
    let (tokens, flagged) = (read_ints(sampled.tokens), read_ints(sampled.flagged));
    let logprobs = HostLogprobs::read(sampled.logprobs.unwrap());
    for (index, row) in rows.iter().enumerate().filter(|&(index, _)| flagged[index] == 0) {
        let context = format!("{context}, row {index}");
        logprobs.assert_unmodified(index, tokens[index] as usize, row, &context);
    }
    tokens
}

fn the_top_n_of_tied_rows_are_their_lowest_ids(device: &Device) {
    let (config, rows) = (SamplerConfig::new(1031, 7), assorted_rows(7, 1031, DType::F32, 5));
    let (requests, batch) = (vec![Request::greedy(); 7], f32s(&rows, device).into());
    assert_unmodified_step(config.with_top_n(256), &requests, batch, &rows, "ties");
}

/// The grammar forbids each row's best token, which in the last is NaN. The bias bans the second best.
fn unmodified_logprobs_ignore_every_stage(device: &Device) {
    let rows = [vec![3.0, 2.0, 1.0, 0.0, -INF], vec![NAN, 2.0, 1.0, 0.0, -INF]];
    let request = Request::greedy().with_logit_bias(vec![(1, -INF), (3, 9.0)]);
    let grammar = grammar_tensor(&[vec![0b11110], vec![0b11110]], device);
    let batch = Batch::from(f32s(&rows, device)).with_grammar(grammar);
    for (truncation, top_n) in [(true, 6), (false, 2), (false, 0)] {
        let config = SamplerConfig::new(5, 2).with_bias_entries(2).with_truncation(truncation);
        let (config, requests) = (config.with_top_n(top_n), [request.clone(), request.clone()]);
        let tokens = assert_unmodified_step(config, &requests, batch.clone(), &rows, "stages");
        assert_eq!(tokens, [3, 3]);
    }
}

fn logprobs_need_no_top_n(device: &Device) {
    let config =
        SamplerConfig::new(4, 1).with_truncation(false).with_logprobs(LogprobSource::Final);
    let logprobs =
        sampler_with(config, &[], device).sample(f32s(&[[2.0; 4]], device)).logprobs.unwrap();
    assert_eq!((logprobs.top.dims(), logprobs.top_tokens.dims()), ([1, 0], [1, 0]));
    assert_logprob(read(logprobs.token)[0][0], 0.25f64.ln(), "one of four");
}
