//! What a [`Generator`](super::Generator) is given, and what it gives.

use crate::model::Model;
use burn_fused_ops::{Flag, Request, WarmUpOptions};

/// The capacities of a [`Generator`](super::Generator).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GeneratorOptions {
    /// The most jobs that run at once. 1 by default.
    pub rows: usize,
    /// The tokens that the KV caches hold, of all jobs together. By default each row has a whole context.
    pub cache_tokens: Option<usize>,
    /// The most tokens of prompts in one step, which warm-up also covers. 2,048 by default.
    pub prefill_tokens: usize,
    /// Runs each step op by op, and not as a graph.
    pub eager: bool,
    /// Draws tokens on the host.
    pub on_host: bool,
    /// Where tuned plans are kept.
    pub warm_up: WarmUpOptions,
    /// Guesses tokens, so that a step can emit several.
    pub drafter: Option<Drafter>,
    /// How many it guesses for each job and step, from 1 to 15. 4 by default.
    pub drafts: usize,
    /// As [`DecoderConfig::batch_invariant`](burn_fused_ops::DecoderConfig::batch_invariant).
    pub batch_invariant: bool,
}

/// Where the drafts of [speculation](burn_fused_ops::Speculation) come from.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Drafter {
    /// N-grams of the job's own prompt and answer.
    Lookup,
    /// A smaller model with the same vocabulary and device, and a context that is no shorter.
    Model(Box<Model>),
}

impl Default for GeneratorOptions {
    fn default() -> Self {
        let warm_up = WarmUpOptions::default();
        Self {
            rows: 1,
            cache_tokens: None,
            prefill_tokens: 2048,
            eager: false,
            on_host: false,
            warm_up,
            drafter: None,
            drafts: 4,
            batch_invariant: false,
        }
    }
}

impl GeneratorOptions {
    /// Sets [`rows`](Self::rows).
    #[must_use]
    pub fn with_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    /// Sets [`cache_tokens`](Self::cache_tokens).
    #[must_use]
    pub fn with_cache_tokens(self, cache_tokens: usize) -> Self {
        Self { cache_tokens: Some(cache_tokens), ..self }
    }

    /// Sets [`prefill_tokens`](Self::prefill_tokens).
    #[must_use]
    pub fn with_prefill_tokens(self, prefill_tokens: usize) -> Self {
        Self { prefill_tokens, ..self }
    }

    /// Sets [`drafter`](Self::drafter).
    #[must_use]
    pub fn with_drafter(self, drafter: Drafter) -> Self {
        Self { drafter: Some(drafter), ..self }
    }

    /// Sets [`batch_invariant`](Self::batch_invariant).
    #[must_use]
    pub fn with_batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }
}

/// A prompt to answer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Job {
    /// Its tokens.
    pub prompt: Vec<u32>,
    /// The most tokens of its answer, which also ends at the model's context.
    pub max_tokens: usize,
    /// How it is sampled. By default, as the model's [`generation`](crate::Model::generation) says.
    pub request: Option<Request>,
}

impl Job {
    /// With the model's own sampling settings.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self { prompt, max_tokens, request: None }
    }

    /// Sets [`request`](Self::request).
    #[must_use]
    pub fn with_request(self, request: Request) -> Self {
        Self { request: Some(request), ..self }
    }
}

/// Jobs are numbered from 0, as they are submitted.
pub type JobId = usize;

/// What a step did for a job. With a drafter, a step may have several for one job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The job.
    pub job: JobId,
    /// The next token of its answer. An end token is not part of that.
    pub token: Option<u32>,
    /// Why it is over, if it is.
    pub finish: Option<Finish>,
}

/// Why a job is over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// It drew an end token.
    End,
    /// It reached its `max_tokens`, or the model's context.
    Length,
    /// It could not go on.
    Flagged(Flag),
}
