//! What goes into a step, and what comes out.

use super::SamplerConfig;
use crate::support::{arguments::to_i32, check::Op, setters::setters};
use burn::tensor::{DType, Device, Int, Shape, Tensor};

pub(super) const SAMPLER: Op = Op("Sampler");

/// The inputs of one step. Logits alone convert into one, with their leading dimensions as rows.
///
/// ```
/// # use burn::tensor::{Device, Tensor};
/// # use burn_fused_ops::Batch;
/// # let device = Device::flex();
/// let logits = Tensor::<3>::zeros([2, 1, 40], &device);
/// let batch = Batch::from(logits).with_slots(Tensor::from_ints([5, -1], &device));
/// assert_eq!(batch.logits.dims(), [2, 40]);
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Batch {
    /// `[rows, vocab]`, in f32, f16 or bf16. They are only read.
    pub logits: Tensor<2>,
    /// Each row's slot; without it, row `i` has slot `i`. -1 marks a padding row, which changes
    /// nothing, and any other slot out of range flags its row. Rows that draw must not share a slot.
    pub slots: Option<Tensor<1, Int>>,
    /// `[rows, ceil(vocab / 32)]`, in i32 or u32. Token `t` is allowed if bit `t % 32` of word
    /// `t / 32` is set, as llguidance and XGrammar write it. It overrides any bias.
    pub grammar: Option<Tensor<2, Int>>,
}

/// A step's results, on the device.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// let logits = Tensor::<2>::from_floats([[0.0, 99.0], [0.0, f32::NAN]], &device);
/// let sampled = Sampler::new(SamplerConfig::new(2, 2), &device)?.sample(logits);
/// assert_eq!(sampled.tokens.try_into_vec_as::<i32>()?, [1, 0]);
/// assert_eq!(sampled.flagged.try_into_vec_as::<i32>()?, [0, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Sampled {
    /// Each row's token id, in i32. A flagged or padding row has 0.
    pub tokens: Tensor<1, Int>,
    /// 1 where a row had NaN, no token left, a slot out of range, or a history that has
    /// [overflowed](super::History::overflowed); else 0. Such a row does not advance its slot.
    pub flagged: Tensor<1, Int>,
    /// Present if the sampler was built with logprobs.
    pub logprobs: Option<Logprobs>,
}

/// A step's f32 logprobs. They mean nothing in a flagged or padding row.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// let config = SamplerConfig::new(3, 1).with_logprobs(LogprobSource::Final).with_top_n(2);
/// let sampled = Sampler::new(config, &device)?.sample(Tensor::<2>::from_floats([[2.0, 1.0, 3.0]], &device));
/// assert_eq!(sampled.logprobs.unwrap().top_tokens.try_into_vec_as::<i32>()?, [2, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Logprobs {
    /// The logprob of each row's token.
    pub token: Tensor<1>,
    /// `[rows, top_n]`: the best tokens, best first, then -1 if the distribution has fewer.
    pub top_tokens: Tensor<2, Int>,
    /// `[rows, top_n]`: their logprobs, and -inf beside a -1.
    pub top: Tensor<2>,
}

/// The distributions that the next step would draw from.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// let mut sampler = Sampler::new(SamplerConfig::new(2, 1), &device)?;
/// let distribution = sampler.probabilities(Tensor::<2>::zeros([1, 2], &device));
/// assert_eq!(distribution.values.try_into_vec_as::<f32>()?, [0.5, 0.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Distribution {
    /// `[rows, vocab]` in f32. A flagged or padding row is NaN.
    pub values: Tensor<2>,
    /// As [`Sampled::flagged`].
    pub flagged: Tensor<1, Int>,
}

impl<const D: usize> From<Tensor<D>> for Batch {
    #[track_caller]
    fn from(logits: Tensor<D>) -> Self {
        let shape = SAMPLER.rows("logits", &logits);
        let logits = match D {
            2 => Tensor::from_dispatch(logits.into_dispatch()),
            #[cfg(feature = "kernels")]
            _ if !shape.contains(&0)
                && !logits.is_autodiff()
                && crate::support::device::client(&logits.device()).is_some() =>
            {
                crate::support::reshape::as_rows(logits)
            }
            _ => logits.reshape(Shape::from(shape)),
        };
        Self { logits, slots: None, grammar: None }
    }
}

impl Batch {
    setters!(with_slots: slots[some] = Tensor<1, Int>, with_grammar: grammar[some] = Tensor<2, Int>);

    /// Checks the tensors, and returns them without autodiff and with i32 slots. `slotted` rows have a slot.
    #[track_caller]
    pub(super) fn checked(self, slotted: usize, config: &SamplerConfig, device: &Device) -> Self {
        let Self { logits, slots, grammar } = self;
        let [rows, vocab] = SAMPLER.rows("logits", &logits);
        SAMPLER.expect(
            vocab == config.vocab,
            format_args!("logits of width {}", config.vocab),
            vocab,
        );
        SAMPLER.same_device("the logits", logits.device(), device);
        SAMPLER.refuse_tracked("logits", &logits);
        SAMPLER.buffer(rows * vocab, logits.dtype(), device);
        if let Some(slots) = &slots {
            SAMPLER.expect(
                slots.dims() == [slotted],
                format_args!("a slot for each of {slotted} rows"),
                slots.dims(),
            );
            SAMPLER.same_device("the slots", slots.device(), device);
        } else {
            SAMPLER.expect(
                slotted <= config.slots,
                format_args!("at most {} rows, one a slot", config.slots),
                slotted,
            );
        }
        if let Some(grammar) = &grammar {
            let (shape, dtype) = ([rows, vocab.div_ceil(32)], grammar.dtype());
            SAMPLER.expect(
                grammar.dims() == shape,
                format_args!("a grammar mask of {shape:?}"),
                grammar.dims(),
            );
            SAMPLER.expect(
                matches!(dtype, DType::I32 | DType::U32),
                format_args!("a grammar mask in i32 or u32"),
                dtype,
            );
            SAMPLER.same_device("the grammar mask", grammar.device(), device);
        }
        Self {
            logits: logits.without_autodiff(),
            slots: slots.map(|slots| to_i32(slots.without_autodiff())),
            grammar: grammar.map(Tensor::without_autodiff),
        }
    }
}

impl Sampled {
    pub(super) fn with_autodiff(self) -> Self {
        let logprobs = self.logprobs.map(Logprobs::with_autodiff);
        Self { tokens: self.tokens.autodiff(), flagged: self.flagged.autodiff(), logprobs }
    }
}

impl Logprobs {
    pub(super) fn with_autodiff(self) -> Self {
        let Self { token, top_tokens, top } = self;
        Self { token: token.autodiff(), top_tokens: top_tokens.autodiff(), top: top.autodiff() }
    }
}
