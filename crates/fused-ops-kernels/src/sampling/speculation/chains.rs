//! Each row's drafts, on the host and in a kernel.

use crate::{
    common::{PerRow, TensorView, per_row::RowValues},
    sampling::slots::{history::append_to_history, view::Slots},
};
use cubecl::prelude::*;

/// The most drafts of a row.
pub const MAX_DRAFTS: usize = 15;
/// Each draft is compared with every end token.
pub const MAX_END_TOKENS: usize = 256;

/// What a step verifies.
#[derive(Clone, Copy)]
pub struct Drafts<'a> {
    /// `[rows, drafts]`, in i32.
    pub tokens: &'a TensorView,
    /// How many of them each row has, in i32. Without it, all.
    pub counts: Option<&'a PerRow>,
    /// `[rows × drafts, vocab]`, in f32: what each was drawn from.
    pub probabilities: Option<&'a TensorView>,
    /// Tokens that end a chain, in i32, and their number.
    pub end_tokens: Option<(&'a PerRow, usize)>,
}

impl Drafts<'_> {
    /// What is missing binds the tokens, and ignores them.
    pub(super) fn arg(&self, vocab: usize) -> ChainsLaunch {
        let (rows, most) = (self.tokens.rows(), self.tokens.width());
        let unused = PerRow { handle: self.tokens.handle.clone(), stride: 0 };
        let (end_tokens, ends) = self.end_tokens.unwrap_or((&unused, 0));
        let is_i32 = self.tokens.dtype.size() == size_of::<i32>();
        assert!(is_i32 && most <= MAX_DRAFTS && ends <= MAX_END_TOKENS, "drafts that do not fit");
        ChainsLaunch::new(
            self.tokens.matrix_buffer(),
            self.counts.unwrap_or(&unused).arg(rows),
            end_tokens.arg(ends.max(1)),
            self.tokens.row_stride(),
            rows,
            most as u32,
            self.counts.is_some().into(),
            ends,
            vocab as u32,
        )
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Chains {
    tokens: Box<[u32]>,
    counts: RowValues<u32>,
    end_tokens: RowValues<u32>,
    stride: usize,
    pub rows: usize,
    /// The drafts that a row has room for.
    pub most: u32,
    has_counts: u32,
    ends: usize,
    vocab: u32,
}

#[cube]
impl Chains {
    pub fn positions(&self) -> usize {
        self.most as usize + 1
    }

    pub fn count(&self, row: usize) -> u32 {
        min(self.given_count(row), self.most)
    }

    /// It is in the vocabulary, even past the row's count or in a chain that is not valid.
    pub fn token(&self, row: usize, position: u32) -> u32 {
        min(self.given_token(row, min(position, self.most - 1)), self.vocab - 1)
    }

    /// Whether its count and its tokens are in range.
    pub fn is_valid(&self, row: usize) -> bool {
        let mut largest = 0u32;
        for position in 0..self.count(row) {
            largest = max(largest, self.given_token(row, position));
        }
        largest < self.vocab && self.given_count(row) <= self.most
    }

    pub fn is_end(&self, token: u32) -> bool {
        let mut matches = 0u32;
        for number in 0..self.ends {
            matches += u32::cast_from(self.end_tokens.at(number) == token);
        }
        matches > 0
    }

    /// Adds `count` tokens to the history of `owner`, a row of `slots`. All but `last` are drafts of `row`.
    /// The whole cube must call.
    pub fn record(&self, row: usize, count: u32, last: u32, slots: &mut Slots, owner: usize) {
        if comptime![slots.has_entries] {
            for position in 0..select(slots.most_history > 0, count, 0) {
                sync_slot();
                let (slot, draft) = (slots.of_row(owner), self.token(row, position));
                append_to_history(
                    slots,
                    &slot,
                    select(position + 1 == count, last, draft),
                    self.vocab,
                );
            }
        }
    }

    fn given_count(&self, row: usize) -> u32 {
        select(self.has_counts == 0, self.most, self.counts.at(row))
    }

    fn given_token(&self, row: usize, position: u32) -> u32 {
        self.tokens[row * self.stride + position as usize]
    }
}

/// Shows every unit what the others wrote to a slot. CubeCL's CPU runtime has only the plain barrier,
/// which there orders all memory.
#[cube]
fn sync_slot() {
    let device = comptime::device_properties().comptime();
    if comptime![device.hardware.num_cpu_cores.is_some()] {
        sync_cube();
    } else {
        sync_storage();
    }
}
