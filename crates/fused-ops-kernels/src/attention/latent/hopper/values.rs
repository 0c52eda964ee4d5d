//! A warpgroup that adds up half the columns of the weighted values.

use super::{KEYS, VALUE_SIZE, own_head, stages::*};
use crate::{
    attention::{
        indexing::Task,
        merge::Partials,
        rows::{Chunk, QUAD},
    },
    common::{
        Half,
        assembly::{load_shared, load_shared_words},
        hopper::{
            barrier,
            pipeline::Cursor,
            wgmma::{self, Accumulators, Operands},
        },
        view::Strided,
    },
};
use cubecl::prelude::*;

/// Of an instruction. The assembler wants its registers to fit in what a unit starts with.
const COLUMNS: usize = 128;
/// The instructions that cover the warpgroup's half.
const PARTS: usize = VALUE_SIZE / 2 / COLUMNS;
/// Of 16 columns, in an instruction.
const RUNS: usize = COLUMNS / 16;
const PANEL_BYTES: usize = KEYS * ROW_BYTES;

/// `side` is which half.
#[cube]
#[allow(clippy::too_many_arguments, reason = "the kernel's own")]
pub fn sum<F: Float>(
    output: &mut Strided<F, Const<QUAD>>,
    partials: &mut Partials<Const<QUAD>>,
    stages: &Stages,
    task: &Task,
    blocks: usize,
    heads: usize,
    side: u32,
    #[comptime] half: Half,
) {
    let (mut key_cursor, mut cursor) = (Cursor::start(), Cursor::start());
    let mut sums = Sequence::<Accumulators>::new();
    #[unroll]
    for _ in 0..PARTS {
        sums.push(Accumulators::zeros(COLUMNS));
    }
    for _ in 0..blocks {
        // The scorer has waited for the block, and fenced it.
        stages.weights.wait_full(&cursor);
        let (factors, weights) = (read_factors(stages, &cursor), read_weights(stages, &cursor));
        barrier::sync_lanes();
        stages.weights.release(&cursor);
        stages.weights.advance(&mut cursor);
        if plane_any(factors[0] != 1.0 || factors[1] != 1.0) {
            scale(&mut sums, &factors);
        }

        let values = stages.block(&key_cursor) + side * (KEYS * VALUE_SIZE) as u32;
        add_values(&mut sums, &weights, wgmma::matrix_offset(values), half);
        stages.keys.release(&key_cursor);
        stages.keys.advance(&mut key_cursor);
    }

    stages.weights.wait_full(&cursor);
    scale(&mut sums, &read_factors(stages, &cursor));
    let first = side as usize * (VALUE_SIZE / 2 / QUAD) + wgmma::own_quad();
    #[unroll]
    for row in 0..2usize {
        let (head, mut quads) = (own_head() + row * 8, Array::new(PARTS * RUNS));
        #[unroll]
        for run in 0..PARTS * RUNS {
            let (part, index) =
                (sums.index(comptime![run / RUNS]), comptime![run % RUNS * 8 + row * 2]);
            quads[run] = wgmma::adjacent(&part.values, index, comptime![index + 4]);
        }
        if head < heads {
            let shape = comptime![[PARTS * RUNS, 4, VALUE_SIZE / QUAD]];
            partials.store::<F>(output, task, head, first, &quads, shape);
        }
    }
}

/// `values` is a [`wgmma::matrix_offset`].
#[cube]
fn add_values(
    sums: &mut Sequence<Accumulators>,
    weights: &Array<Chunk>,
    values: u32,
    #[comptime] half: Half,
) {
    #[unroll]
    for part in 0..PARTS {
        sums.index_mut(part).pin();
    }
    wgmma::fence();
    #[unroll]
    for index in 0..KEYS / DEPTH * PARTS {
        let (step, part) = (comptime![index / PARTS], comptime![index % PARTS]);
        let bytes = comptime![step * DEPTH * ROW_BYTES + part * KEYS * COLUMNS * 2];
        let right = wgmma::panels_descriptor(values + comptime![bytes as u32 / 16], PANEL_BYTES);
        let operands = comptime![Operands::Transposed(half)];
        sums.index_mut(part).multiply_add::<Chunk>(weights[step], right, operands);
    }
    wgmma::commit();
    #[unroll]
    for part in 0..PARTS {
        sums.index_mut(part).wait(0usize);
    }
}

#[cube]
fn scale(sums: &mut Sequence<Accumulators>, factors: &Array<f32>) {
    #[unroll]
    for part in 0..PARTS {
        sums.index_mut(part).scale_rows(factors);
    }
}

#[cube]
fn read_factors(stages: &Stages, cursor: &Cursor) -> Array<f32> {
    let mut factors = Array::<f32>::new(2usize);
    #[unroll]
    for row in 0..2usize {
        factors[row] = load_shared(stages.factor(cursor, row));
    }
    factors
}

#[cube]
fn read_weights(stages: &Stages, cursor: &Cursor) -> Array<Chunk> {
    let mut weights = Array::<Chunk>::new(KEYS / DEPTH);
    #[unroll]
    for step in 0..KEYS / DEPTH {
        let (words, mut fragment) =
            (load_shared_words(stages.fragment(cursor, step)), Chunk::empty());
        #[unroll]
        for word in 0..4usize {
            fragment.insert(word, *words.index(word));
        }
        weights[step] = fragment;
    }
    weights
}
