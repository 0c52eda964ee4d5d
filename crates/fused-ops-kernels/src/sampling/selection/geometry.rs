//! The sizes that follow from a row's width. None but `parts` comes from a plan.

use super::{
    chunk::dense_chunks,
    scratch::{row_words, unmodified_words},
};

/// As many as the largest cube has units.
const MAX_COLUMNS: usize = 1024;

#[derive(Debug, Clone, Copy)]
pub struct Geometry {
    pub dense_chunks: usize,
    /// With a chunk for each token that may be adjusted.
    pub most_chunks: usize,
    pub columns: usize,
    pub levels: usize,
    pub bins: usize,
    /// A row's scratch, in words.
    pub scratch_stride: usize,
}

impl Geometry {
    /// For rows with room for `entries` adjusted tokens, `parts` histograms, and perhaps an unmodified row.
    pub fn new(vocab: usize, entries: usize, parts: usize, unmodified: bool) -> Self {
        let dense_chunks = dense_chunks(vocab);
        let most_chunks = dense_chunks + entries;
        // Few distinct values, since each is compiled apart.
        let columns = if most_chunks <= 128 { 128 } else { MAX_COLUMNS };
        let bins = if vocab <= 4096 {
            32
        } else if vocab < 40_000 {
            256
        } else {
            1024
        };
        let before = if unmodified { unmodified_words(dense_chunks) } else { 0 };
        Self {
            dense_chunks,
            most_chunks,
            columns,
            levels: most_chunks.div_ceil(columns),
            bins,
            // Whole cache lines, so that rows do not share one.
            scratch_stride: (before + row_words(most_chunks, parts * bins)).next_multiple_of(32),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        common::{Hardware, KernelPlan},
        sampling::selection::SelectionPlan,
    };

    #[test]
    fn scratch_is_within_a_quarter_of_the_logits_and_a_megabyte() {
        for hardware in &Hardware::samples()[..2] {
            for vocab in [32_000, 50_257, 128_256, 151_936, 262_144, 2_621_440] {
                for rows in 1..=512 {
                    for plan in SelectionPlan::legal(hardware, [rows, vocab]) {
                        let words =
                            Geometry::new(vocab, 1040, plan.parts as usize, false).scratch_stride;
                        assert!(
                            rows * words * 4 <= rows * vocab + 1_000_000,
                            "{rows}x{vocab} {plan}"
                        );
                    }
                }
            }
        }
    }
}
