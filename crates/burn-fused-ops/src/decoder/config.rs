//! What a [`Decoder`](super::Decoder) is given, and what it gives.

use crate::{KvCache, Pages, Request, SamplerConfig, setters::setters};
use burn::tensor::{Int, Tensor};

/// A model that a [`Decoder`](super::Decoder) can run. That type has an example.
pub trait DecodeModel {
    /// Takes one token of each row, writes its keys and values to `caches`, and returns the
    /// `[rows, vocab]` logits that follow.
    ///
    /// It may be recorded once and replayed. So it must launch the same ops at every call, must not
    /// read a tensor back or make one from host data, and must keep no state outside `caches`.
    fn decode(&self, step: &DecodeStep, caches: &mut [KvCache]) -> Tensor<2>;
}

/// What a [`Decoder`](super::Decoder) gives its model, in i32 on the device. An idle row has the token
/// 0, the position 0, the slot -1 and the length 0.
#[derive(Debug)]
#[non_exhaustive]
pub struct DecodeStep {
    /// Each row's token.
    pub tokens: Tensor<1, Int>,
    /// Its position in its sequence.
    pub positions: Tensor<1, Int>,
    /// Where its keys and values go.
    pub slots: Tensor<1, Int>,
    /// What it attends to, itself included.
    pub pages: Pages,
}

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
    /// The sampler. Its slots are the decoder's rows.
    pub sampler: SamplerConfig,
    /// The most pages of a sequence.
    pub max_pages: usize,
    /// The slots in a page of every cache.
    pub page_size: usize,
    /// Whether rows may have grammar masks.
    pub grammars: bool,
    /// Runs each step op by op, even where it could be a graph.
    pub eager: bool,
}

impl DecoderConfig {
    /// With no grammar masks.
    pub fn new(sampler: SamplerConfig, [max_pages, page_size]: [usize; 2]) -> Self {
        Self { sampler, max_pages, page_size, grammars: false, eager: false }
    }

    setters!(with_grammars: grammars = bool, with_eager: eager = bool);
}

/// A sequence that is ready to decode: the caches hold its tokens before `position`.
///
/// ```
/// # use burn_fused_ops::*;
/// let prompt = [1, 50, 7];
/// let sequence = Sequence::new(prompt[2], 2, vec![9]).with_request(Request::default().with_seed(3));
/// assert_eq!(sequence.position, prompt.len() - 1);
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Sequence {
    /// The token that the next step takes, such as the last of the prompt.
    pub token: u32,
    /// That token's position.
    pub position: usize,
    /// Its pages, in order.
    pub pages: Vec<u32>,
    /// How it is sampled. Greedily by default.
    pub request: Request,
}

impl Sequence {
    /// A sequence that is sampled greedily.
    pub fn new(token: u32, position: usize, pages: Vec<u32>) -> Self {
        Self { token, position, pages, request: Request::greedy() }
    }

    setters!(with_request: request = Request);
}

/// What [`Decoder::step`](super::Decoder::step) did with a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// It has no sequence.
    Idle,
    /// It drew this token, which the next step takes.
    Token(u32),
    /// Its logits had NaN, or no token was left. The row is now idle.
    Flagged,
}
