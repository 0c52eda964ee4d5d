//! What a [`Decoder`](super::Decoder) asks of a model, and what it gives it.

use crate::ops::{attention::Pages, kv_cache::KvCache};
use burn::tensor::{Int, Tensor};

/// A model that a [`Decoder`](super::Decoder) can run. That type has an example.
pub trait DecodeModel {
    /// Takes one token of each row, writes its keys and values to `caches`, and returns the
    /// `[rows, vocab]` logits that follow. The rows are as many as `step.tokens`, and in no fixed order.
    /// With [`Speculation`](super::Speculation), several rows are successive tokens of one sequence, so a
    /// layer must write all their keys before it attends.
    ///
    /// It may be recorded and replayed. So for a number of rows it must always launch the same ops, must
    /// not read a tensor back or make one from host data, and must keep no state outside `caches`.
    fn decode(&self, step: &DecodeStep, caches: &mut [KvCache]) -> Tensor<2>;

    /// Writes the keys and values of a chunk of prompts, whose `step.pages` are ragged. It is never
    /// recorded.
    ///
    /// By default it is [`decode`](Self::decode). A model that leaves its head out here saves the time
    /// and the memory of a row of logits for every token.
    fn prefill(&self, step: &DecodeStep, caches: &mut [KvCache]) {
        self.decode(step, caches);
    }

    /// How many of the newest tokens are read from that cache, if not all. Its layer must take its slots
    /// and pages from [`DecodeStep::of_cache`]. A decoder that hands out pages then takes back those that
    /// have left the window, so the cache may be smaller than the others.
    fn sliding_window(&self, _cache: usize) -> Option<usize> {
        None
    }
}

/// What a [`Decoder`](super::Decoder) gives its model, in i32 on the device. An idle row has the token
/// 0, the position 0, the slot -1 and the length 0.
#[derive(Debug)]
#[non_exhaustive]
pub struct DecodeStep {
    /// Each row's token. In a prefill, the tokens of one prompt after another.
    pub tokens: Tensor<1, Int>,
    /// Its position in its sequence.
    pub positions: Tensor<1, Int>,
    /// Where its keys and values go.
    pub slots: Tensor<1, Int>,
    /// What it attends to, itself included.
    pub pages: Pages,
    /// If so, the model's own choice of ops must not depend on the number of tokens either.
    pub batch_invariant: bool,
    /// The model's first among the decoder's caches.
    pub(super) first_cache: usize,
    /// The slots and pages of the caches with a sliding window, and which those are.
    pub(super) windowed: Option<(Addresses, Vec<usize>)>,
}

/// A step's slots and pages.
pub(super) type Addresses = (Tensor<1, Int>, Pages);

impl DecodeStep {
    /// The slots and the pages in that cache. They differ from the fields if it has a
    /// [sliding window](DecodeModel::sliding_window).
    pub fn of_cache(&self, cache: usize) -> (&Tensor<1, Int>, &Pages) {
        match &self.windowed {
            Some(((slots, pages), caches)) if caches.contains(&(self.first_cache + cache)) => {
                (slots, pages)
            }
            _ => (&self.slots, &self.pages),
        }
    }
}
