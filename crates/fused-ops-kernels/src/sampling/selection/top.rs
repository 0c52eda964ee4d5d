//! The list of each row's best few tokens, with their logprobs.

use super::{
    batch::Row, candidates::*, probability::probability, rank::*, scratch::RowResult, tally::Tally,
};
use crate::common::{per_row::word_per_row, weight::*};
use cubecl::{prelude::*, server::Handle};

/// The most tokens that a step can list for a row.
pub const MAX_TOP_N: usize = CAPACITY as usize;

/// Where the lists go. The buffers are packed, with 32-bit elements.
#[derive(Debug, Clone)]
pub struct TopBuffers {
    /// How many tokens to list for a row.
    pub count: usize,
    /// Their ids.
    pub tokens: Handle,
    /// Their logprobs.
    pub logprobs: Handle,
}

impl TopBuffers {
    /// Absent if the lists are empty.
    pub(crate) fn arg(&self, rows: usize) -> Option<TopLaunch> {
        assert!(self.count <= MAX_TOP_N, "too many top tokens");
        let words = |handle| word_per_row(handle, rows * self.count);
        (self.count > 0)
            .then(|| TopLaunch::new(words(&self.tokens), words(&self.logprobs), self.count as u32))
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Top {
    tokens: Box<[u32]>,
    logprobs: Box<[f32]>,
    pub count: u32,
}

#[cube]
impl Top {
    /// Lists the first of the `len` tokens in `sorted`, and pads with -1 and -inf. The whole cube must call.
    pub fn write(&mut self, row: &Row, result: &RowResult, sorted: &Candidates, len: u32) {
        for position in range_stepped(UNIT_POS, self.count, CUBE_DIM) {
            let at = row.index * self.count as usize + position as usize;
            self.tokens[at] = u32::MAX;
            self.logprobs[at] = from_bits(NEG_INFINITY_BITS);
            if position < len {
                let rank = sorted.at(position, Tally::zero()).rank;
                self.tokens[at] = rank_token(rank);
                self.logprobs[at] =
                    probability(row, result, rank_key(rank), rank_token(rank), true);
            }
        }
    }
}
