use crate::{
    support::{
        error::{Error, require, within},
        setters::setters,
    },
    tune::Plan,
};
use fused_ops_kernels::sampling::{Cause, Layout, MAX_TOP_N, MAX_VOCAB, Progress, Settings};

/// Each of a request's biases and history tokens takes a unit in one launch.
const MAX_ENTRIES: usize = 1 << 20;
/// All slots together, in 32-bit words: 4 GiB.
const MAX_STATE_WORDS: usize = 1 << 30;

/// A sampler's stages and capacities. Its launches depend on these alone, never on its requests,
/// so a captured graph serves later requests too. A stage that is off costs nothing.
///
/// ```
/// # use burn_fused_ops::{LogprobSource, SamplerConfig};
/// let config = SamplerConfig::new(151_936, 64)
///     .with_history(4096)
///     .with_logprobs(LogprobSource::Unmodified)
///     .with_top_n(5);
/// assert_eq!(config.slots, 64);
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct SamplerConfig {
    /// The width of the logits, from 1 to 4,194,304.
    pub vocab: usize,
    /// How many requests it holds at once.
    pub slots: usize,
    /// Whether requests may use min-p, top-k and top-p. On by default; off saves a launch.
    pub truncation: bool,
    /// How many tokens of prompt and output a slot remembers, up to 1,048,576. Penalties need
    /// this, and a row is flagged once they need more. A [`Decoder`](crate::Decoder) raises it to
    /// its longest sequence. 0 by default.
    pub history: usize,
    /// How many tokens a request may bias, up to 1,048,576. 0 by default.
    pub bias_entries: usize,
    /// Whether each step gives logprobs, and of what.
    pub logprobs: Option<LogprobSource>,
    /// How many of the best tokens those logprobs list, up to 256. 0 by default.
    pub top_n: usize,
    /// Reads the logits back and samples on the host, as Flex always does. Such a step cannot be
    /// captured, and draws other tokens than the device does, from the same distribution.
    pub on_host: bool,
    /// How the work is laid over the device. The tokens are the same for every plan.
    pub plan: Plan,
    /// Flags a row with its cause, and not with 1.
    pub(crate) gives_causes: bool,
}

/// The distribution that logprobs describe.
///
/// ```
/// # use burn_fused_ops::*;
/// let config = SamplerConfig::new(32_000, 1).with_logprobs(LogprobSource::default());
/// assert_eq!(config.logprobs, Some(LogprobSource::Unmodified));
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogprobSource {
    /// The softmax of the logits as the model gave them.
    #[default]
    Unmodified,
    /// The one that the token was drawn from.
    Final,
}

impl SamplerConfig {
    /// A sampler with temperature, min-p, top-k, top-p and grammar masks.
    pub fn new(vocab: usize, slots: usize) -> Self {
        Self {
            vocab,
            slots,
            truncation: true,
            history: 0,
            bias_entries: 0,
            logprobs: None,
            top_n: 0,
            on_host: false,
            plan: Plan::default(),
            gives_causes: false,
        }
    }

    setters!(
        with_truncation: truncation = bool,
        with_history: history = usize,
        with_bias_entries: bias_entries = usize,
        with_logprobs: logprobs[some] = LogprobSource,
        with_top_n: top_n = usize,
        with_on_host: on_host = bool,
        with_plan: plan = Plan,
    );

    pub(crate) fn validate(&self) -> Result<(), Error> {
        within("vocab", self.vocab, 1..=MAX_VOCAB)?;
        within("history", self.history, 0..=MAX_ENTRIES)?;
        within("bias_entries", self.bias_entries, 0..=MAX_ENTRIES)?;
        within("slots", self.slots, 1..=MAX_STATE_WORDS / self.layout().slot_words())?;
        within("top_n", self.top_n, 0..=MAX_TOP_N)?;
        require(
            self.top_n == 0 || self.logprobs.is_some(),
            "top_n",
            "0 while `logprobs` is off",
            self.top_n,
        )
    }

    /// The longest `history` that the limits allow beside the other capacities, which are valid.
    pub(crate) fn most_history(&self) -> usize {
        let words = |history: usize| self.with_history(history).layout().slot_words();
        let spare = (MAX_STATE_WORDS / self.slots).checked_sub(words(1));
        spare.map_or(0, |spare| 1 + spare / (words(2) - words(1))).min(MAX_ENTRIES)
    }

    pub(super) fn flag(&self, cause: Cause) -> i32 {
        if self.gives_causes { cause as i32 } else { 1 }
    }

    pub(super) fn require_slot(&self, slot: usize) -> Result<(), Error> {
        let slots = self.slots;
        require(slot < slots, "slot", format_args!("one below the sampler's {slots}"), slot)
    }

    /// The words of slots with these settings, each at its first step.
    pub(super) fn encode(&self, settings: &[Settings]) -> Vec<i32> {
        let slot = |settings: &Settings| self.layout().encode(settings, &Progress::default());
        bytemuck::cast_vec(settings.iter().flat_map(slot).collect())
    }

    pub(super) fn layout(&self) -> Layout {
        Layout {
            vocab: self.vocab,
            slots: self.slots,
            biases: self.bias_entries,
            history: self.history,
        }
    }
}
