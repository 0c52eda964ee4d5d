//! A consumer warpgroup. A lane has two rows, eight apart, and shares each with three other lanes.

use super::{CONSUMERS, Hopper, ROWS, rings::*, schedule::Progress};
use crate::{
    attention::{
        finish::Finish,
        paging::Paging,
        prefill::query_tile::{Grouping, QueryTile},
        row_softmax::RowSoftmax,
        score::Scoring,
    },
    common::{
        assembly::load_shared,
        hopper::{
            barrier, copy,
            pipeline::Cursor,
            wgmma::{
                self, Accumulators, GROUP_ROWS, GROUP_UNITS, Operands, ROW_LANES, STEP_OFFSET,
                STEPS,
            },
        },
        view::Strided,
        weight::{NEG_INFINITY_BITS, from_bits},
    },
};
use cubecl::prelude::*;

/// The keys, or the columns, of one instruction along K.
const DEPTH: usize = 16;
/// In a row of a panel, in the units of a descriptor.
const ROW_OFFSET: u32 = PANEL_CHUNKS as u32;

/// `plane` counts from the first consumer.
#[cube]
#[allow(clippy::too_many_arguments, reason = "the kernel's own")]
pub fn consume<F: Float, N: Size>(
    output: &mut Strided<F, N>,
    finish: &mut Finish,
    rings: &Rings,
    paging: &Paging,
    scoring: &Scoring,
    grouping: &Grouping,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let (mut query_cursor, mut key_cursor, mut value_cursor) =
        (Cursor::start(), Cursor::start(), Cursor::start());
    let (group, mut progress) = (plane / 4, Progress::start());
    let first_row = (plane * 16 + UNIT_POS % 32 / 4) as usize;
    if group == 1 {
        pass_turn(group);
    }
    loop {
        let tile = progress.tile(paging, grouping);
        let blocks = plane_broadcast(select(tile.rows > 0, tile.blocks(ROWS) as u32, 0), 0u32);
        if blocks == 0 {
            break;
        }
        let mut rows = Rows::new(paging, &tile, first_row, plan);
        let queries = wgmma::matrix_offset(rings.queries.stage(&query_cursor))
            + group * (GROUP_ROWS as u32 * ROW_OFFSET);
        rings.queries.pipeline.wait_full(&query_cursor);
        rings.keys.pipeline.wait_full(&key_cursor);
        barrier::fence_async_proxy();
        let mut scores = start_scores(queries, rings.keys.stage(&key_cursor), plan);
        let present = read_mask(rings, &key_cursor);
        scores.wait(0usize);
        rings.keys.pipeline.release(&key_cursor);
        rings.keys.pipeline.advance(&mut key_cursor);
        rows.weigh(&mut scores, &present, &tile, 0u32, scoring);
        rows.keep_weights::<F>(&scores);

        let mut values_were_boxes = false;
        for block in 1..blocks {
            rings.keys.pipeline.wait_full(&key_cursor);
            rings.values.pipeline.wait_full(&value_cursor);
            let present = read_mask(rings, &key_cursor);
            let keys_were_boxes = comptime![plan.box_rows > 0].runtime() && is_whole(&present);
            if !(keys_were_boxes && values_were_boxes) {
                barrier::fence_async_proxy();
            }
            values_were_boxes = keys_were_boxes;
            rows.sums.pin();
            await_turn(group);
            let mut scores = start_scores(queries, rings.keys.stage(&key_cursor), plan);
            rows.start_values(rings.values.stage(&value_cursor));
            pass_turn(group);
            scores.wait(1usize);
            rings.keys.pipeline.release(&key_cursor);
            rings.keys.pipeline.advance(&mut key_cursor);
            let corrections = rows.weigh(&mut scores, &present, &tile, block, scoring);
            // This returns at once. Its loop, which seems to need the weights, keeps the assembler
            // from waiting for the sums before the softmax.
            let stage = value_cursor.stage | u32::cast_from(rows.has_negative_total());
            rings.values.pipeline.wait_full(&value_cursor.with_stage(stage));
            rows.sums.wait(0usize);
            rings.values.pipeline.release(&value_cursor);
            rings.values.pipeline.advance(&mut value_cursor);
            rows.keep_weights::<F>(&scores);
            if plane_any(corrections[0] != 1.0 || corrections[1] != 1.0) {
                rows.sums.scale_rows(&corrections);
            }
        }

        rings.values.pipeline.wait_full(&value_cursor);
        barrier::fence_async_proxy();
        rows.sums.pin();
        rows.start_values(rings.values.stage(&value_cursor));
        let factors = rows.factors(finish, scoring, &tile, first_row);
        rows.sums.wait(0usize);
        rings.values.pipeline.release(&value_cursor);
        rings.values.pipeline.advance(&mut value_cursor);
        rows.sums.scale_rows(&factors);
        store::<F, N>(output, &rows.sums, rings, &query_cursor, &tile, plane, plan);
        rings.queries.pipeline.release(&query_cursor);
        rings.queries.pipeline.advance(&mut query_cursor);
        progress.advance(&rings.schedule);
    }
    if group == 0 {
        await_turn(group);
    }
}

#[cube]
fn await_turn(group: u32) {
    barrier::numbered(1 + group, CONSUMERS * GROUP_UNITS, true);
}

#[cube]
fn pass_turn(group: u32) {
    barrier::numbered(2 - group, CONSUMERS * GROUP_UNITS, false);
}

#[cube]
fn read_mask(rings: &Rings, cursor: &Cursor) -> Array<u32> {
    let mut words = Array::<u32>::new(MASK_WORDS);
    #[unroll]
    for word in 0..MASK_WORDS {
        words[word] = u32::reinterpret(load_shared(rings.mask(cursor, word as u32)));
    }
    words
}

#[cube]
fn is_whole(present: &Array<u32>) -> bool {
    present[0] & present[1] & present[2] & present[3] == u32::MAX
}

/// Starts the products of the warpgroup's queries, at that offset, with the stage of keys at `keys`.
#[cube]
fn start_scores(queries: u32, keys: u32, #[comptime] plan: Hopper) -> Accumulators {
    let (mut scores, keys) = (Accumulators::zeros(ROWS), wgmma::matrix_offset(keys));
    let operands = comptime![Operands::Halves(plan.half)];
    wgmma::fence();
    #[unroll]
    for step in 0..comptime![plan.head_size / DEPTH] {
        let offset = comptime![
            (step / STEPS * PANEL_BYTES / 16) as u32 + (step % STEPS) as u32 * STEP_OFFSET
        ];
        let (left, right) = (wgmma::descriptor(queries + offset), wgmma::descriptor(keys + offset));
        if comptime![step == 0] {
            scores.multiply(left, right, operands);
        } else {
            scores.multiply_add::<u64>(left, right, operands);
        }
    }
    wgmma::commit();
    scores
}

/// The lowest `count` bits, of which there may be more than 32, or fewer than none.
#[cube]
fn low_bits(count: i32) -> u32 {
    select(count >= 32, u32::MAX, (1u32 << (max(count, 0) as u32 % 32)) - 1)
}

/// A lane's two rows.
#[derive(CubeType)]
struct Rows {
    sums: Accumulators,
    /// Of the block whose values are added next.
    weights: Array<Chunk>,
    softmaxes: Sequence<RowSoftmax>,
    /// The first key that each sees and the end of those, from the tile's first.
    bounds: Array<i32>,
    #[cube(comptime)]
    plan: Hopper,
}

#[cube]
impl Rows {
    fn new(paging: &Paging, tile: &QueryTile, first_row: usize, #[comptime] plan: Hopper) -> Rows {
        let (mut softmaxes, mut bounds) =
            (Sequence::<RowSoftmax>::new(), Array::<i32>::new(4usize));
        #[unroll]
        for row in 0..2usize {
            let visible = tile.visible(paging, first_row + row * 8);
            bounds[2 * row] = (visible.start - tile.start) as i32;
            bounds[2 * row + 1] = (visible.end - tile.start) as i32;
            softmaxes.push(RowSoftmax::new());
        }
        let (sums, weights) =
            (Accumulators::zeros(comptime![plan.head_size]), Array::new(ROWS / DEPTH));
        Rows { sums, weights, softmaxes, bounds, plan }
    }

    /// Turns a block's products into weights, and returns each row's correction.
    fn weigh(
        &mut self,
        scores: &mut Accumulators,
        present: &Array<u32>,
        tile: &QueryTile,
        block: u32,
        scoring: &Scoring,
    ) -> Array<f32> {
        #[unroll]
        for index in 0..ROWS / 2 {
            scores.values[index] = scoring.unscaled(scores.values[index]);
        }
        let first = tile.start + block as usize * ROWS;
        if !is_whole(present) || first < tile.common_start || first + ROWS > tile.common_end {
            self.mask(scores, present, block as i32 * ROWS as i32);
        }
        let (mut corrections, half) = (Array::<f32>::new(2usize), comptime![self.plan.half]);
        #[unroll]
        for row in 0..2usize {
            let mut largest = scores.values[2 * row];
            #[unroll]
            for key in 1..ROWS / 4 {
                largest = max(largest, scores.values[key / 2 * 4 + 2 * row + key % 2]);
            }
            corrections[row] =
                self.softmaxes.index_mut(row).advance(largest, scoring, ROW_LANES, half);
        }
        let mut origins = Array::<f32>::new(2usize);
        #[unroll]
        for row in 0..2usize {
            origins[row] = 0.0;
        }
        let (upper, lower) = (self.softmaxes.index(0usize), self.softmaxes.index(1usize));
        if plane_any(upper.is_far_from_zero(scoring) || lower.is_far_from_zero(scoring)) {
            // Each row decides for itself, so that its neighbours do not change its bits.
            origins[0] = select(upper.is_far_from_zero(scoring), upper.maximum, 0.0);
            origins[1] = select(lower.is_far_from_zero(scoring), lower.maximum, 0.0);
            #[unroll]
            for index in 0..ROWS / 2 {
                scores.values[index] -= origins[index / 2 % 2];
            }
        }
        #[unroll]
        for index in 0..ROWS / 2 {
            let row = comptime![index / 2 % 2];
            let softmax = self.softmaxes.index_mut(row);
            scores.values[index] =
                softmax.weigh_from(origins[row], scores.values[index], scoring, half);
        }
        corrections
    }

    /// `first` is the block's first key, from the tile's.
    fn mask(&self, scores: &mut Accumulators, present: &Array<u32>, first: i32) {
        #[unroll]
        for own in 0..2 * MASK_WORDS {
            let (word, row) = (comptime![own / 2], comptime![own % 2]);
            let skipped = first + comptime![32 * word as i32];
            let in_range = low_bits(self.bounds[2 * row + 1] - skipped)
                & !low_bits(self.bounds[2 * row] - skipped);
            let seen = (present[word] & in_range) >> (UNIT_POS % 4 * 2);
            #[unroll]
            for key in 0..8usize {
                let index = comptime![(word * 4 + key / 2) * 4 + 2 * row + key % 2];
                let is_seen = seen & comptime![1u32 << (key / 2 * 8 + key % 2)] != 0;
                scores.values[index] =
                    select(is_seen, scores.values[index], from_bits(NEG_INFINITY_BITS));
            }
        }
    }

    /// Never, as no weight is.
    fn has_negative_total(&self) -> bool {
        min(self.softmaxes.index(0usize).total, self.softmaxes.index(1usize).total) < 0.0
    }

    fn keep_weights<F: Float>(&mut self, weights: &Accumulators) {
        #[unroll]
        for step in 0..ROWS / DEPTH {
            self.weights[step] = weights.fragment::<F>(comptime![step * 8]);
        }
    }

    /// Starts to add the stage of values at `values`.
    fn start_values(&mut self, values: u32) {
        let (first, operands) =
            (wgmma::matrix_offset(values), comptime![Operands::Transposed(self.plan.half)]);
        wgmma::fence();
        #[unroll]
        for step in 0..ROWS / DEPTH {
            let right =
                wgmma::panels_descriptor(first + (step * DEPTH) as u32 * ROW_OFFSET, PANEL_BYTES);
            self.sums.multiply_add::<Chunk>(self.weights[step], right, operands);
        }
        wgmma::commit();
    }

    fn factors(
        &self,
        finish: &mut Finish,
        scoring: &Scoring,
        tile: &QueryTile,
        first_row: usize,
    ) -> Array<f32> {
        let (mut factors, half) = (Array::<f32>::new(2usize), comptime![self.plan.half]);
        #[unroll]
        for own in 0..2usize {
            let row = first_row + own * 8;
            let records = row < tile.rows && UNIT_POS.is_multiple_of(4);
            factors[own] = self.softmaxes.index(own).factor(
                finish,
                scoring,
                tile.coord(row),
                records,
                ROW_LANES,
                half,
            );
        }
        factors
    }
}

/// The plane's rows take the place of its own queries, so that it can store whole chunks.
#[cube]
fn store<F: Float, N: Size>(
    output: &mut Strided<F, N>,
    sums: &Accumulators,
    rings: &Rings,
    cursor: &Cursor,
    tile: &QueryTile,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let (first_row, lane, chunks) =
        (plane as usize * 16, UNIT_POS as usize % 32, comptime![plan.chunks()]);
    #[unroll]
    for run in 0..comptime![plan.head_size / DEPTH] {
        let place = swizzled(first_row + lane % 16, 2 * run + lane / 16);
        let address = rings.queries.stage(cursor) + (place * CHUNK_BYTES) as u32;
        copy::store_fragment(address, sums.fragment::<F>(comptime![run * 8]));
    }
    barrier::sync_lanes();
    #[unroll]
    for step in 0..comptime![chunks / 2] {
        let row = first_row + lane / chunks + comptime![step * 32 / chunks];
        if row < tile.rows {
            let index = output.index(tile.coord(row), lane % chunks);
            output.data[index] =
                Vector::<F, N>::reinterpret(rings.read(cursor, row, lane % chunks));
        }
    }
    barrier::sync_lanes();
}
