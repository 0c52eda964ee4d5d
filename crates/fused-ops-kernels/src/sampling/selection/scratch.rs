//! A row's scratch words: its result, its chunks' summaries, and its histograms.

use super::{batch::*, histogram::*, rank::*, tally::*};
use crate::common::weight::{from_bits, inverse_temperature};
use cubecl::prelude::*;

const RESULT_WORDS: usize = 8;
/// A chunk's max key; the sum of its weights relative to that; and the token that it would yield.
const SUMMARY_WORDS: usize = 3;

pub const DONE: u32 = 0;
/// Waits for `radix_select`.
pub const WIDE: u32 = 1;
/// Has NaN, no token left, no slot, or a history that overflowed.
pub const INVALID: u32 = 2;
/// Done, and its best tokens are written.
pub const LISTED: u32 = 3;

pub fn row_words(chunks: usize, histogram_bins: usize) -> usize {
    RESULT_WORDS + chunks * SUMMARY_WORDS + histogram_bins * BIN_WORDS as usize
}

/// The words of an unmodified row, which come before the row's own. It yields no token, and has no
/// entries or histogram.
#[cube]
pub fn unmodified_words(dense_chunks: usize) -> usize {
    RESULT_WORDS + dense_chunks * (SUMMARY_WORDS - 1)
}

/// What the selection has found for a row.
#[derive(CubeType)]
pub struct RowResult {
    pub status: u32,
    pub maximum: u32,
    /// The lowest rank kept. In a wide row, the lowest that may be.
    pub pivot: u64,
    /// The mass kept. In a wide row, that of all tokens, if the scan summed their weights.
    pub mass: u64,
    pub token: u32,
}

#[cube]
impl RowResult {
    pub fn scale(&self, row: &Row) -> Scale {
        Scale {
            maximum: value_of(self.maximum),
            inverse_temperature: inverse_temperature(row.temperature),
        }
    }

    /// The goal of top-p, within the mass kept so far.
    pub fn nucleus(&self, row: &Row) -> Tally {
        Tally::nucleus(self.mass, row.top_p)
    }
}

#[cube]
impl<F: Float, N: Size> Batch<F, N> {
    pub fn result(&self, row: &Row) -> RowResult {
        let at = row.scratch;
        RowResult {
            status: self.scratch[at],
            maximum: self.scratch[at + 1],
            pivot: join_words(self.scratch[at + 2], self.scratch[at + 3]),
            mass: join_words(self.scratch[at + 4], self.scratch[at + 5]),
            token: self.scratch[at + 6],
        }
    }

    pub fn set_result(&mut self, row: &Row, result: &RowResult) {
        let at = row.scratch;
        self.scratch[at] = result.status;
        self.scratch[at + 1] = result.maximum;
        self.scratch[at + 2] = result.pivot as u32;
        self.scratch[at + 3] = high_word(result.pivot);
        self.scratch[at + 4] = result.mass as u32;
        self.scratch[at + 5] = high_word(result.mass);
        self.scratch[at + 6] = result.token;
    }

    /// [`EXCLUDED`] past the row's last chunk.
    pub fn chunk_max(&self, row: &Row, chunk: u32) -> u32 {
        let maximum = self.scratch[self.word(row, 0, min(chunk, row.chunks - 1))];
        select(chunk < row.chunks, maximum, EXCLUDED)
    }

    pub fn chunk_mass(&self, row: &Row, chunk: u32, scale: Scale) -> u64 {
        let sum = from_bits(self.scratch[self.word(row, 1, min(chunk, row.chunks - 1))]);
        to_mass(scale.weight(self.chunk_max(row, chunk)) * sum)
    }

    pub fn chunk_token(&self, row: &Row, chunk: u32) -> u32 {
        self.scratch[self.word(row, 2, chunk)]
    }

    pub fn set_chunk_max(&mut self, row: &Row, chunk: u32, maximum: u32) {
        let at = self.word(row, 0, chunk);
        self.scratch[at] = maximum;
    }

    pub fn set_chunk_weight(&mut self, row: &Row, chunk: u32, weight: f32) {
        let at = self.word(row, 1, chunk);
        self.scratch[at] = u32::reinterpret(weight);
    }

    pub fn set_chunk_token(&mut self, row: &Row, chunk: u32, token: u32) {
        let at = self.word(row, 2, chunk);
        self.scratch[at] = token;
    }

    pub fn save_histogram(&mut self, row: &Row, part: u32, histogram: &Histogram) {
        let bins = comptime![self.config.bins];
        for bin in range_stepped(UNIT_POS, bins, CUBE_DIM) {
            let (at, tally) = (self.bin_word(row, part, bin), histogram.bin(bin));
            self.scratch[at] = tally.count;
            self.scratch[at + bins as usize] = tally.mass as u32;
            self.scratch[at + bins as usize * 2] = high_word(tally.mass);
        }
    }

    /// Sums the saved histograms of the row's parts.
    pub fn load_histogram(&self, row: &Row, parts: u32, histogram: &mut Histogram) {
        let bins = comptime![self.config.bins];
        for bin in range_stepped(UNIT_POS, bins, CUBE_DIM) {
            let mut sum = Tally::zero();
            for part in 0..parts {
                let at = self.bin_word(row, part, bin);
                let (low, high) =
                    (self.scratch[at + bins as usize], self.scratch[at + bins as usize * 2]);
                sum = sum.plus(Tally { count: self.scratch[at], mass: join_words(low, high) });
            }
            histogram.set_bin(bin, sum);
        }
    }

    fn word(&self, row: &Row, field: u32, offset: u32) -> usize {
        row.scratch + RESULT_WORDS + (field * row.most_chunks + offset) as usize
    }

    fn bin_word(&self, row: &Row, part: u32, bin: u32) -> usize {
        self.word(row, SUMMARY_WORDS as u32, part * comptime![self.config.bins * BIN_WORDS] + bin)
    }
}
