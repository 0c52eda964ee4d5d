//! Finishes every row that has few candidates, and stores a histogram of each other row.
//!
//! A row has several cubes when the batch is small. They all reach the same result, which the first
//! writes. The rest only help to fill the histogram. An unmodified row has one more, the last.

use super::{
    batch::*,
    binning::fill_histogram,
    candidates::*,
    chunk::*,
    finish::{Draws, finish_row},
    histogram::*,
    rank::*,
    scratch::*,
    tally::*,
    threshold::{Maxima, visited, visits},
    top::Top,
};
use crate::common::{
    dependent_launch::await_earlier_kernels,
    extension::attribute::limit_registers,
    grid::*,
    reduce::{Reducer, any_group},
};
use cubecl::prelude::*;

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn filter_candidates<F: Float, N: Size>(
    batch: &mut Batch<F, N>,
    draws: ComptimeOption<&mut Draws>,
    top: ComptimeOption<&mut Top>,
    #[define(F)] _dtype: ElemType,
) {
    // So that a processor holds two cubes. With entries it would spill.
    if comptime![batch.config.cube.units == 512 && !batch.config.has_entries] {
        limit_registers(64usize);
    }
    await_earlier_kernels();
    let index = grid_row();
    if index >= batch.rows {
        terminate!();
    }
    let config = comptime![batch.config];
    let mut row = batch.row(index);
    if comptime![config.unmodified] {
        batch.make_unmodified(&mut row, CUBE_POS_X == parts(config));
    }
    let mut keys = Reducer::<u32>::new(comptime![config.cube]);
    let mut prefix_sum = PrefixSum::new(comptime![config.cube]);

    let maxima = batch.maxima(&row);
    let own_max = batch.own_max(&row, &maxima);
    let maximum = keys.max(own_max);
    let mut result =
        RowResult { status: DONE, maximum, pivot: worst_rank(LOWEST), mass: 0, token: 0 };
    let scale = result.scale(&row);
    if maximum == NAN_KEY || maximum == EXCLUDED || !(row.slot.is_live() || row.is_unmodified) {
        result.status = INVALID;
    } else if row.is_greedy() {
        result.token = keys.min(own_first_at::<F, N>(&*batch, &row, own_max, maximum));
        result.pivot = rank_of(maximum, result.token);
        result.mass = to_mass(1.0);
    } else {
        if row.uses_full_mass() {
            let own = batch.own_mass(&row, scale);
            let prefix = prefix_sum.exclusive(own);
            result.mass = prefix.total.mass;
            if comptime![config.draws] && !row.has_top_p() && !row.is_unmodified {
                result.token = draw_chunk::<F, N>(&*batch, &row, scale, own, &prefix);
            }
        }
        // With its whole mass known, the unmodified row finds its best tokens as top-k would.
        #[comptime]
        if let ComptimeOption::Some(top) = &top {
            row.top_k = select(row.is_unmodified, top.count, row.top_k);
        }
        if comptime![config.truncates || config.lists] {
            if !row.is_unfiltered() {
                truncate::<F, N>(batch, &row, &maxima, &mut result, &mut prefix_sum, top);
            }
        }
    }

    if UNIT_POS == 0 && (CUBE_POS_X == 0 || row.is_unmodified) {
        batch.set_result(&row, &result);
    }
    if CUBE_POS_X == 0 {
        #[comptime]
        if let ComptimeOption::Some(draws) = draws {
            finish_row::<F, N>(batch, &row, &result, draws);
        }
    }
}

/// The cubes of a row, but for that of its unmodified row.
#[cube]
fn parts(#[comptime] config: KernelConfig) -> u32 {
    CUBE_COUNT_X - comptime![u32::from(config.unmodified)]
}

/// The lowest id at `maximum` among this unit's chunks.
#[cube]
fn own_first_at<F: Float, N: Size>(
    batch: &Batch<F, N>,
    row: &Row,
    own_max: u32,
    maximum: u32,
) -> u32 {
    let config = comptime![batch.config];
    let mut first = u32::MAX.runtime();
    if own_max == maximum {
        #[unroll(config.unrolls())]
        for visit in 0..visits(row, config) {
            let chunk = visited(row, visit, config);
            let token = batch.chunk_token(row, min(chunk, row.chunks - 1));
            first = min(first, select(batch.chunk_max(row, chunk) == maximum, token, u32::MAX));
        }
    }
    first
}

/// Draws a chunk by its mass, and takes the token that the scan drew in it.
#[cube]
fn draw_chunk<F: Float, N: Size>(
    batch: &Batch<F, N>,
    row: &Row,
    scale: Scale,
    own: Tally,
    prefix: &Prefix,
) -> u32 {
    let config = comptime![batch.config];
    let mut drawn = Shared::<[u32]>::new_slice(1usize);
    let point = Tally::draw(prefix.total.mass, high_word(row.random)).mass;
    let mut before = prefix.before.mass;
    if before < point && before + own.mass >= point {
        let mut winner = 0u32;
        #[unroll(config.unrolls())]
        for visit in 0..visits(row, config) {
            let chunk = visited(row, visit, config);
            winner = select(before < point, chunk, winner);
            before += batch.chunk_mass(row, chunk, scale);
        }
        drawn[0] = batch.chunk_token(row, winner);
    }
    sync_cube();
    drawn[0]
}

/// Applies min-p, top-k and top-p. Only the first plane learns the result. An unmodified row keeps every token, and
/// lists its best in `top` unless it is wide.
#[cube]
fn truncate<F: Float, N: Size>(
    batch: &mut Batch<F, N>,
    row: &Row,
    maxima: &Maxima,
    result: &mut RowResult,
    prefix_sum: &mut PrefixSum,
    top: ComptimeOption<&mut Top>,
) {
    let config = comptime![batch.config];
    let scale = result.scale(row);
    let mut histogram = Histogram::new(comptime![config.bins], comptime![config.cube]);
    let mut chunks = Candidates::new();
    let mut tokens = Candidates::new();
    histogram.clear();
    chunks.clear();
    tokens.clear();
    sync_cube();

    let mut floor = row.min_p_floor(scale.maximum);
    let mut goal = Tally::top(row.top_k);
    if row.uses_full_mass() {
        goal = result.nucleus(row);
        floor = nucleus_floor(row, scale, result.mass, batch.vocab);
    }
    if row.top_k > 0 || row.uses_full_mass() {
        floor = max(floor, batch.threshold(row, maxima, scale, goal, &mut histogram, prefix_sum));
    }

    let len = gather_candidates::<F, N>(&*batch, row, maxima, floor, &mut chunks, &mut tokens);
    if len <= CAPACITY {
        tokens.sort(len, scale, comptime![config.cube]);
        if row.is_unmodified {
            #[comptime]
            if let ComptimeOption::Some(top) = top {
                top.write(row, &*result, &tokens, len);
                result.status = LISTED;
            }
        } else if any_group(UNIT_POS == 0, comptime![config.cube.lanes]) {
            choose(row, &tokens, len, result, config);
        }
    } else if comptime![config.truncates] && !row.is_unmodified {
        result.status = WIDE;
        result.pivot = worst_rank(floor);
        histogram.clear();
        sync_cube();
        fill_histogram::<F, N>(&*batch, row, &*result, parts(config), &mut histogram);
        sync_cube();
        batch.save_histogram(row, CUBE_POS_X, &histogram);
    }
}

/// Tokens with less than `(1 - p) / vocab` of the row's mass cannot together hold its last `1 - p`.
#[cube]
fn nucleus_floor(row: &Row, scale: Scale, whole: u64, vocab: u32) -> u32 {
    let lightest = (1.0 - max(row.top_p, 0.0)) * to_weight(whole) / vocab as f32;
    // The margin covers the rounding of this estimate.
    key_below(scale.maximum, (0.01 - lightest.ln()) * row.temperature)
}

/// Pushes to `tokens` all at or above `floor`, reading only the chunks that have any. Returns their
/// number, or a number above [`CAPACITY`] if they do not fit.
#[cube]
fn gather_candidates<F: Float, N: Size>(
    batch: &Batch<F, N>,
    row: &Row,
    maxima: &Maxima,
    floor: u32,
    chunks: &mut Candidates,
    tokens: &mut Candidates,
) -> u32 {
    let config = comptime![batch.config];
    #[unroll(config.unrolls())]
    for visit in 0..visits(row, config) {
        if batch.visited_max(row, maxima, visit) >= floor {
            chunks.push(visited(row, visit, config) as u64);
        }
    }
    sync_cube();
    let mut len = chunks.count();
    if len <= CAPACITY {
        for item in range_stepped(UNIT_POS, len * RUNS as u32, CUBE_DIM) {
            let chunk = chunks.unsorted_at(item / RUNS as u32) as u32;
            let run = batch.scanned_runs(row, chunk, item % RUNS as u32, 1usize);
            #[unroll]
            for position in 0..RUN {
                let key = key_of(run.bits[position]);
                if key >= floor {
                    tokens.push(rank_of(key, run.id(position)));
                }
            }
        }
        sync_cube();
        len = tokens.count();
    }
    len
}

/// The whole plane must call.
#[cube]
fn choose(
    row: &Row,
    tokens: &Candidates,
    len: u32,
    result: &mut RowResult,
    #[comptime] config: KernelConfig,
) {
    let lanes = comptime![config.cube.lanes];
    let top = select(row.top_k > 0, min(row.top_k, len), len);
    let mut last = tokens.at(top - 1, Tally::zero());
    if row.has_top_p() {
        let whole = select(row.uses_full_mass(), result.mass, last.through);
        last = tokens.locate(top, Tally::zero(), Tally::nucleus(whole, row.top_p), lanes);
    }
    result.pivot = last.rank;
    result.mass = last.through;
    if comptime![config.draws] {
        let goal = Tally::draw(last.through, high_word(row.random));
        result.token = rank_token(tokens.locate(top, Tally::zero(), goal, lanes).rank);
    }
}
