//! The capacities of a [`Decoder`](super::Decoder).

use super::Speculation;
use crate::{
    ops::sampling::SamplerConfig,
    support::{
        error::{Error, within},
        setters::setters,
    },
};

/// The words of a page table, and those of the grammar masks: 1 GiB each.
const MAX_WORDS: usize = 1 << 28;
const MAX_PREFILL_TOKENS: usize = 1 << 20;

/// The capacities of a [`Decoder`](super::Decoder).
///
/// ```
/// # use burn_fused_ops::*;
/// // 64 sequences at once, each of up to 512 pages of 16 tokens.
/// let config = DecoderConfig::new(SamplerConfig::new(128_256, 64), [512, 16]).with_grammars(true);
/// assert_eq!(config.max_pages * config.page_size, 8192);
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct DecoderConfig {
    /// The sampler. Its slots are the decoder's rows, and its `history` is raised to the longest sequence.
    pub sampler: SamplerConfig,
    /// The most pages of a sequence.
    pub max_pages: usize,
    /// The slots in a page of every cache.
    pub page_size: usize,
    /// Whether rows may have grammar masks.
    pub grammars: bool,
    /// Runs each step op by op, even where it could be a graph.
    pub eager: bool,
    /// The rows of the smallest step, 1 by default. Larger ones have each power of two, up to the
    /// sampler's slots.
    pub fewest_rows: usize,
    /// The most tokens of prompts that a step prefills, 2,048 by default. The rows that are decoding wait
    /// for them.
    pub prefill_tokens: usize,
    /// Gives a sequence the same logits, bit for bit, whatever its batch, its row, its pages, the chunks of
    /// its prompt, its drafts or the tuned plans. This crate's ops then take fixed plans, which are slower.
    pub batch_invariant: bool,
}

/// A [`DecoderConfig`], alone or [with speculation](DecoderConfig::with_speculation).
#[derive(Debug)]
pub struct DecoderSetup {
    pub(super) config: DecoderConfig,
    pub(super) speculation: Option<Speculation>,
}

impl From<DecoderConfig> for DecoderSetup {
    fn from(config: DecoderConfig) -> Self {
        Self { config, speculation: None }
    }
}

impl DecoderConfig {
    /// With no grammar masks.
    pub fn new(sampler: SamplerConfig, [max_pages, page_size]: [usize; 2]) -> Self {
        Self {
            sampler,
            max_pages,
            page_size,
            grammars: false,
            eager: false,
            fewest_rows: 1,
            prefill_tokens: 2048,
            batch_invariant: false,
        }
    }

    setters!(
        with_grammars: grammars = bool,
        with_eager: eager = bool,
        with_fewest_rows: fewest_rows = usize,
        with_prefill_tokens: prefill_tokens = usize,
        with_batch_invariant: batch_invariant = bool,
    );

    /// For a decoder whose steps verify drafts.
    pub fn with_speculation(self, speculation: Speculation) -> DecoderSetup {
        DecoderSetup { config: self, speculation: Some(speculation) }
    }

    /// Checks it, and fills in what follows from the rest.
    pub(super) fn completed(mut self) -> Result<Self, Error> {
        let Self { sampler, max_pages, page_size, .. } = self;
        sampler.validate()?;
        within("max_pages", max_pages, 1..=MAX_WORDS / sampler.slots)?;
        within("page_size", page_size, 1..=(i32::MAX as usize - 1) / max_pages)?;
        within("slots", sampler.slots, 1..=MAX_WORDS / sampler.vocab.div_ceil(32))?;
        within("fewest_rows", self.fewest_rows, 1..=sampler.slots)?;
        within("prefill_tokens", self.prefill_tokens, 1..=MAX_PREFILL_TOKENS)?;
        // The last token that a sequence draws is never cached.
        let longest = (max_pages * page_size + 1).min(sampler.most_history());
        self.sampler.history = sampler.history.max(longest);
        self.eager |= sampler.on_host;
        Ok(self)
    }

    /// The rows of each step, fewest first.
    pub(super) fn step_sizes(&self) -> Vec<usize> {
        let next = |&rows: &usize| {
            (rows < self.sampler.slots)
                .then(|| (rows + 1).next_power_of_two().min(self.sampler.slots))
        };
        std::iter::successors(Some(self.fewest_rows), next).collect()
    }
}
