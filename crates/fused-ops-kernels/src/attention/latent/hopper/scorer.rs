//! The scorer, which runs each head's online softmax.

use super::{HEAD_SIZE, HEADS, KEYS, own_head, stages::*};
use crate::{
    attention::{
        indexing::Task,
        merge::Partials,
        row_softmax::RowSoftmax,
        rows::QUAD,
        score::{INITIAL_MAX, Scoring},
    },
    common::{
        Half,
        assembly::{load_shared_words, store_shared, store_shared_words},
        hopper::{
            barrier,
            pipeline::Cursor,
            wgmma::{self, Accumulators, Operands, ROW_LANES, STEP_OFFSET, STEPS},
        },
        weight::{NEG_INFINITY_BITS, from_bits},
    },
};
use cubecl::prelude::*;

/// After the last block it sends one more stage, with the factors that finish the sums.
#[cube]
pub fn score<F: Float>(
    partials: &mut Partials<Const<QUAD>>,
    stages: &Stages,
    scoring: &Scoring,
    task: &Task,
    blocks: usize,
    heads: usize,
    #[comptime] half: Half,
) {
    let (mut key_cursor, mut cursor) = (Cursor::start(), Cursor::start());
    let mut softmaxes = Sequence::<RowSoftmax>::new();
    softmaxes.push(RowSoftmax::new());
    softmaxes.push(RowSoftmax::new());
    for _ in 0..blocks {
        stages.keys.wait_full(&key_cursor);
        barrier::fence_async_proxy();
        let masks = load_shared_words(stages.mask(&key_cursor, 0u32));
        let mut scores = start_scores(stages.queries, stages.block(&key_cursor), half);
        stages.keys.advance(&mut key_cursor);
        stages.weights.wait_empty(&cursor);
        scores.wait(0usize);

        #[unroll]
        for row in 0..2usize {
            let mut largest = from_bits(NEG_INFINITY_BITS);
            #[unroll]
            for key in 0..KEYS / 4 {
                let index = comptime![key / 2 * 4 + 2 * row + key % 2];
                let first = comptime![key / 2 * 8 + key % 2];
                let mask = *masks.index(comptime![first / PLANE_KEYS]) >> (UNIT_POS % 4 * 2);
                scores.values[index] = select(
                    mask & comptime![1u32 << (first % PLANE_KEYS)] != 0,
                    scoring.unscaled(scores.values[index]),
                    from_bits(NEG_INFINITY_BITS),
                );
                largest = max(largest, scores.values[index]);
            }
            let softmax = softmaxes.index_mut(row);
            send_factor(stages, &cursor, softmax.advance(largest, scoring, ROW_LANES, half), row);
            #[unroll]
            for key in 0..KEYS / 4 {
                let index = comptime![key / 2 * 4 + 2 * row + key % 2];
                scores.values[index] = softmax.weigh(scores.values[index], scoring, half);
            }
        }
        #[unroll]
        for step in 0..KEYS / DEPTH {
            let weights = scores.fragment::<F>(comptime![step * 8]);
            store_shared_words(stages.fragment(&cursor, step), weights);
        }
        send(stages, &mut cursor);
    }

    stages.weights.wait_empty(&cursor);
    #[unroll]
    for row in 0..2usize {
        let (top, total, lowered) = softmaxes.index(row).stats(scoring, ROW_LANES, half);
        let (head, maximum) = (own_head() + row * 8, select(total == 0.0, INITIAL_MAX, top));
        let records = head < heads && UNIT_POS.is_multiple_of(4);
        let factor = partials.factor(task, min(head, heads - 1), maximum, total, records);
        send_factor(stages, &cursor, factor * lowered, row);
    }
    send(stages, &mut cursor);
}

#[cube]
fn start_scores(queries: u32, keys: u32, #[comptime] half: Half) -> Accumulators {
    let (queries, keys) = (wgmma::matrix_offset(queries), wgmma::matrix_offset(keys));
    let (mut scores, operands) = (Accumulators::zeros(KEYS), comptime![Operands::Halves(half)]);
    wgmma::fence();
    #[unroll]
    for step in 0..HEAD_SIZE / DEPTH {
        let (panel, within) =
            (comptime![step / STEPS * ROW_BYTES / 16], (step % STEPS) as u32 * STEP_OFFSET);
        let left = wgmma::descriptor(queries + comptime![(panel * HEADS) as u32] + within);
        let right = wgmma::descriptor(keys + comptime![(panel * KEYS) as u32] + within);
        if comptime![step == 0] {
            scores.multiply(left, right, operands);
        } else {
            scores.multiply_add::<u64>(left, right, operands);
        }
    }
    wgmma::commit();
    scores
}

#[cube]
fn send_factor(stages: &Stages, cursor: &Cursor, factor: f32, #[comptime] row: usize) {
    if UNIT_POS.is_multiple_of(4) {
        store_shared(stages.factor(cursor, row), u32::reinterpret(factor));
    }
}

#[cube]
fn send(stages: &Stages, cursor: &mut Cursor) {
    barrier::sync_lanes();
    barrier::arrive_in_cluster(stages.weights.full_barrier(&*cursor), 1usize);
    stages.weights.advance(cursor);
}
