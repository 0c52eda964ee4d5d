//! Where a decoder's drafts come from.

use super::DecodeModel;
use crate::{
    ops::kv_cache::KvCache,
    support::{
        error::{Error, require, within},
        setters::setters,
    },
};
use fused_ops_kernels::sampling::{MAX_DRAFTS, MAX_END_TOKENS};
use std::fmt;

/// Makes each step of a [`Decoder`](super::Decoder) verify some drafts a row, and so emit up to that many
/// tokens more. They are the tokens that it would draw one at a time from the same logits.
///
/// ```
/// # use burn_fused_ops::*;
/// let config = DecoderConfig::new(SamplerConfig::new(128_256, 8), [512, 16]);
/// let setup = config.with_speculation(Speculation::by_lookup(4).with_end_tokens(vec![128_009]));
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Speculation {
    /// The most of a row, from 1 to 15.
    pub drafts: usize,
    /// Up to 256 tokens, after which a step emits no more for that row.
    pub end_tokens: Vec<u32>,
    pub(super) drafter: Drafter,
    /// A draft model's.
    pub(super) caches: Vec<KvCache>,
}

pub(super) enum Drafter {
    Caller,
    Lookup,
    Model(Box<dyn DecodeModel + Send + Sync>),
}

impl Speculation {
    /// With the drafts that [`Decoder::set_drafts`](super::Decoder::set_drafts) gives.
    pub fn by_caller(drafts: usize) -> Self {
        Self { drafts, end_tokens: Vec::new(), drafter: Drafter::Caller, caches: Vec::new() }
    }

    /// With those that [`Sampler::look_up`](crate::Sampler::look_up) finds in each row's own tokens.
    pub fn by_lookup(drafts: usize) -> Self {
        Self { drafter: Drafter::Lookup, ..Self::by_caller(drafts) }
    }

    /// With the greedy tokens of a smaller model, which has the same vocabulary. Its `caches` take the same
    /// pages as the decoder's own.
    pub fn by_model(
        drafts: usize,
        model: impl DecodeModel + Send + Sync + 'static,
        caches: Vec<KvCache>,
    ) -> Self {
        Self { drafter: Drafter::Model(Box::new(model)), caches, ..Self::by_caller(drafts) }
    }

    setters!(with_end_tokens: end_tokens = Vec<u32>);

    pub(super) fn validate(&self, vocab: usize) -> Result<(), Error> {
        within("drafts", self.drafts, 1..=MAX_DRAFTS)?;
        let len = self.end_tokens.len();
        require(
            len <= MAX_END_TOKENS,
            "end_tokens",
            format_args!("at most {MAX_END_TOKENS}"),
            len,
        )?;
        self.end_tokens.iter().try_for_each(|&token| {
            require(
                (token as usize) < vocab,
                "end_tokens",
                format_args!("ids below {vocab}"),
                token,
            )
        })
    }

    /// That of each of its caches.
    pub(super) fn windows(&self) -> impl Iterator<Item = Option<usize>> {
        (0..self.caches.len()).map(|cache| self.drafter.model()?.sliding_window(cache))
    }
}

impl Drafter {
    pub fn model(&self) -> Option<&dyn DecodeModel> {
        if let Self::Model(model) = self { Some(&**model) } else { None }
    }
}

impl fmt::Debug for Drafter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Caller => "Caller",
            Self::Lookup => "Lookup",
            Self::Model(_) => "Model",
        })
    }
}
