//! The KV range of a cube, its page table lookups, and the loads of its tokens.

use super::{geometry::LoadPattern, indexing::lane_load, paging::Paging, search::Piece};
use crate::{
    common::reduce::uniform,
    kv_cache::store::{Fetched, StoreView},
};
use cubecl::prelude::*;

/// The tokens of a sequence that a cube attends to.
#[derive(CubeType)]
pub struct KvRange {
    pub start: usize,
    pub end: usize,
    sequence: usize,
    /// The loads in a slot.
    slot_stride: usize,
    /// The KV head's first load in a slot.
    head_start: usize,
}

#[derive(CubeType)]
pub struct Token {
    /// Where its head starts in a store. A token that does not exist points at a slot that does.
    pub start: usize,
    pub exists: bool,
}

/// The tokens that a lane loads at once.
#[derive(CubeType)]
pub struct Tokens {
    pub starts: Array<usize>,
    pub exist: Array<bool>,
}

#[cube]
impl KvRange {
    /// It has whole strides of tokens. `head_start` and `slot_stride` count loads. The whole plane, of
    /// `lanes`, must call.
    pub fn new(
        paging: &Paging,
        split: &Piece,
        head_start: usize,
        slot_stride: usize,
        #[comptime] stride: usize,
        #[comptime] lanes: u32,
    ) -> KvRange {
        let visible = paging.visible(split.item);
        let len = (visible.end - visible.start).div_ceil(split.count * stride) * stride;
        let start = visible.start + split.number * len;
        KvRange {
            start: uniform(start as u32, lanes) as usize,
            end: uniform(min(start + len, visible.end) as u32, lanes) as usize,
            sequence: visible.sequence,
            slot_stride,
            head_start,
        }
    }

    /// The page of the token `wanted`, or of the range's last. The range must not be empty.
    pub fn page(&self, paging: &Paging, wanted: usize) -> u32 {
        paging.page(self.sequence, min(wanted, self.end - 1))
    }

    /// Given its [`Self::page`].
    pub fn token(&self, paging: &Paging, wanted: usize, page: u32) -> Token {
        let slot = paging.slot(page, min(wanted, self.end - 1));
        Token {
            start: slot.number * self.slot_stride + self.head_start,
            exists: wanted < self.end && slot.exists,
        }
    }

    /// From the token `first` on. The range must not be empty.
    pub fn tokens(
        &self,
        paging: &Paging,
        first: usize,
        #[comptime] pattern: LoadPattern,
    ) -> Tokens {
        let count = comptime![pattern.tokens];
        let mut tokens = Tokens { starts: Array::new(count), exist: Array::new(count) };
        #[unroll]
        for index in 0..count {
            let wanted = first + comptime![index * pattern.spacing];
            let token = self.token(paging, wanted, self.page(paging, wanted));
            tokens.starts[index] = token.start;
            tokens.exist[index] = token.exists;
        }
        tokens
    }
}

/// Loads `lane`'s share of the heads at `starts`, as `[token, load]`. Loads past a head's end
/// repeat its last.
#[cube]
pub fn fetch<F: Float, N: Size, W: Size>(
    store: &StoreView<F, N, W>,
    starts: &Array<usize>,
    lane: usize,
    fetched: &mut Fetched<F, N, W>,
    #[comptime] pattern: LoadPattern,
) {
    let per_token = comptime![pattern.loads_per_token()];
    #[unroll]
    for register in 0..comptime![pattern.loads()] {
        let wanted = lane_load(lane, comptime![register % per_token], comptime![pattern.lanes]);
        let load = min(wanted, comptime![pattern.loads_per_head - 1].runtime());
        store.fetch(starts[register / per_token] + load, fetched, register);
    }
}
