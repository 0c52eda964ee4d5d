//! What goes into a verification, and what comes out.

use super::{Logprobs, batch::SAMPLER};
use crate::support::{arguments::to_i32, setters::setters};
use burn::tensor::{DType, Device, Int, Tensor};
use fused_ops_kernels::sampling::{MAX_DRAFTS, MAX_END_TOKENS};

/// Guesses at each row's next tokens, for [`Sampler::verify`](super::Sampler::verify).
///
/// ```
/// # use burn::tensor::{Device, Tensor};
/// # use burn_fused_ops::Drafts;
/// # let device = Device::flex();
/// let drafts = Drafts::new(Tensor::from_ints([[7, 8], [9, -1]], &device));
/// assert!(drafts.with_counts(Tensor::from_ints([2, 1], &device)).probabilities.is_none());
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Drafts {
    /// `[rows, drafts]`, with 1 to 15 drafts.
    pub tokens: Tensor<2, Int>,
    /// How many of them each row has, which may be none. Without it, each has all.
    pub counts: Option<Tensor<1, Int>>,
    /// `[rows, drafts, vocab]`: the distribution that each was drawn from. Any but f32 are cast.
    pub probabilities: Option<Tensor<3>>,
    /// Up to 256 tokens, after which a row emits no more.
    pub end_tokens: Option<Tensor<1, Int>>,
}

/// The results of [`Sampler::verify`](super::Sampler::verify), on the device. That has an example.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Verified {
    /// `[rows, drafts + 1]`, in i32: the tokens that each row emitted, and then -1.
    pub tokens: Tensor<2, Int>,
    /// How many those are. Only a flagged or padding row has none.
    pub counts: Tensor<1, Int>,
    /// As [`Sampled::flagged`](super::Sampled::flagged). Also 1 where a count, a draft, or that draft's
    /// probability is out of range.
    pub flagged: Tensor<1, Int>,
    /// Present if the sampler was built with logprobs. They have a row for each entry of `tokens`.
    pub logprobs: Option<Logprobs>,
}

impl Drafts {
    /// Every row has all its `tokens`.
    pub fn new(tokens: Tensor<2, Int>) -> Self {
        Self { tokens, counts: None, probabilities: None, end_tokens: None }
    }

    setters!(
        with_counts: counts[some] = Tensor<1, Int>,
        with_probabilities: probabilities[some] = Tensor<3>,
        with_end_tokens: end_tokens[some] = Tensor<1, Int>,
    );

    /// Checks the tensors, and returns them without autodiff and in 32 bits.
    #[track_caller]
    pub(super) fn checked(self, vocab: usize, device: &Device) -> Self {
        let Self { tokens, counts, probabilities, end_tokens } = self;
        let [rows, most] = tokens.dims();
        expect_drafts(most);
        SAMPLER.same_device("the drafts", tokens.device(), device);
        if let Some(counts) = &counts {
            let wanted = format_args!("a count of drafts for each of {rows} rows");
            SAMPLER.expect(counts.dims() == [rows], wanted, counts.dims());
            SAMPLER.same_device("the counts of drafts", counts.device(), device);
        }
        if let Some(values) = &probabilities {
            let shape = [rows, most, vocab];
            SAMPLER.rows("the drafts' probabilities", values);
            let wanted = format_args!("the drafts' probabilities as {shape:?}");
            SAMPLER.expect(values.dims() == shape, wanted, values.dims());
            SAMPLER.same_device("the drafts' probabilities", values.device(), device);
            SAMPLER.buffer(rows * most * vocab, DType::F32, device);
        }
        if let Some(ends) = &end_tokens {
            let wanted = format_args!("at most {MAX_END_TOKENS} end tokens");
            SAMPLER.expect(ends.dims()[0] <= MAX_END_TOKENS, wanted, ends.dims()[0]);
            SAMPLER.same_device("the end tokens", ends.device(), device);
        }
        let words = |values: Tensor<1, Int>| to_i32(values.without_autodiff());
        Self {
            tokens: to_i32(tokens.without_autodiff()),
            counts: counts.map(words),
            probabilities: probabilities.map(|values| values.without_autodiff().cast(DType::F32)),
            end_tokens: end_tokens.filter(|ends| ends.dims() != [0]).map(words),
        }
    }
}

#[track_caller]
pub(super) fn expect_drafts(most: usize) {
    SAMPLER.expect(
        (1..=MAX_DRAFTS).contains(&most),
        format_args!("1 to {MAX_DRAFTS} drafts a row"),
        most,
    );
}

impl Verified {
    pub(super) fn with_autodiff(self) -> Self {
        let Self { tokens, counts, flagged, logprobs } = self;
        let [counts, flagged] = [counts, flagged].map(Tensor::autodiff);
        Self {
            tokens: tokens.autodiff(),
            counts,
            flagged,
            logprobs: logprobs.map(Logprobs::with_autodiff),
        }
    }
}
