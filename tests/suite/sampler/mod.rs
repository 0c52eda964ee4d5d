mod draws;
mod edge_cases;
mod logprobs;
mod lookup;
mod refusals;
mod rejection;
mod stages;
mod state;
mod verify;

pub use logprobs::{HostLogprobs, assert_unmodified_step};

use crate::support::*;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_fused_ops::{History, Request, Sampler, SamplerConfig};
use fused_ops_reference::sampling::{Adjustments, Filters, Selection};
use rand::{RngExt, rngs::StdRng};

pub fn register(suite: &mut Suite) {
    stages::register(suite);
    logprobs::register(suite);
    draws::register(suite);
    state::register(suite);
    edge_cases::register(suite);
    refusals::register(suite);
    verify::register(suite);
    rejection::register(suite);
    lookup::register(suite);
}

pub fn sampler_with(config: SamplerConfig, requests: &[Request], device: &Device) -> Sampler {
    let mut sampler = Sampler::new(config, device).unwrap();
    for (slot, request) in requests.iter().enumerate() {
        sampler.set_request(slot, request).unwrap();
    }
    sampler
}

/// Eleven requests that between them take every path after the penalties.
pub fn assorted_requests() -> Vec<Request> {
    let settings = [
        (0.8, 0.0, 50, 0.95),
        (1.0, 0.0, 0, 0.9),
        (0.0, 0.0, 5, 0.5),
        (0.7, 0.0, 0, 1.0),
        (100.0, 0.0, 0, 0.4),
        (0.01, 0.0, 0, 0.99),
        (0.7, 0.05, 0, 1.0),
        (2.0, 0.001, 0, 0.9),
        (1.5, 0.01, 600, 0.97),
        (3.0, 0.0, 400, 1.0),
        (1.0, 1.0, 0, 1.0),
    ];
    let request = |(seed, (temperature, min_p, top_k, top_p))| {
        Request::default()
            .with_temperature(temperature)
            .with_min_p(min_p)
            .with_top_k(top_k)
            .with_top_p(top_p)
            .with_seed(seed)
    };
    (1..).zip(settings).map(request).collect()
}

/// Adds a bias, penalties and a prompt. The values are dyadic, so that the adjusted logits of a
/// 16-bit row are exact in f32 and rank as the reference's do.
pub fn with_adjustments(request: Request, vocab: usize, rng: &mut StdRng) -> Request {
    let mut bias: Vec<(u32, f32)> = (0..4)
        .map(|_| (rng.random_range(0..vocab as u32), rng.random_range(-8..40) as f32 / 2.0))
        .collect();
    bias.sort_by_key(|&(token, _)| token);
    bias.dedup_by_key(|&mut (token, _)| token);
    let mut prompt: Vec<u32> =
        (0..rng.random_range(0..6)).map(|_| rng.random_range(0..vocab as u32)).collect();
    prompt.push(bias[0].0);
    let mut request = request.with_logit_bias(bias).with_prompt(prompt);
    if rng.random_bool(0.8) {
        request = request
            .with_repetition_penalty(2.0)
            .with_frequency_penalty(0.25)
            .with_presence_penalty(-0.5);
        request.repetition_window = rng.random_bool(0.5).then(|| rng.random_range(0..6));
    }
    request
}

fn random_grammar(rows: usize, vocab: usize, rng: &mut StdRng) -> Vec<Vec<u32>> {
    (0..rows)
        .map(|_| {
            (0..vocab.div_ceil(32)).map(|_| rng.random::<u32>() | rng.random::<u32>()).collect()
        })
        .collect()
}

fn grammar_tensor(words: &[Vec<u32>], device: &Device) -> Tensor<2, Int> {
    let data = TensorData::new(
        words.iter().flatten().map(|&word| word as i32).collect(),
        [words.len(), words[0].len()],
    );
    Tensor::from_data(data, (device, DType::I32))
}

/// The reference's view of a row.
pub fn reference(
    logits: &[f32],
    request: &Request,
    history: &History,
    grammar: Option<&[u32]>,
) -> Option<Selection> {
    let adjustments = Adjustments {
        bias: &request.logit_bias,
        grammar,
        prompt: &history.prompt,
        output: &history.output,
        repetition: request.repetition_penalty,
        window: request.repetition_window,
        frequency: request.frequency_penalty,
        presence: request.presence_penalty,
    };
    let Request { temperature, min_p, top_k, top_p, .. } = *request;
    Selection::new(&adjustments.apply(logits), Filters { temperature, min_p, top_k, top_p })
}

/// Checks a row of log-probabilities, and returns the reference's for the same kept set.
#[track_caller]
pub fn assert_distribution(logprobs: &[f32], selection: &Selection, context: &str) -> Vec<f64> {
    let kept = kept(logprobs);
    assert!(
        selection.accepts(&kept),
        "{context}: kept {}, not the best {:?}",
        kept.len(),
        selection.allowed
    );
    let want = selection.logprobs(kept.len());
    logprobs.iter().zip(&want).for_each(|(&got, &want)| assert_logprob(got, want, context));
    want
}
