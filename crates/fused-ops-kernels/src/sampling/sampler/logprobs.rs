//! The logprob of each row's token, and its best few tokens.

use super::distribution::probability;
use crate::{
    common::{
        dependent_launch::await_earlier_kernels, extension::attribute::limit_registers,
        grid::grid_row, weight::*,
    },
    sampling::selection::{
        batch::*, candidates::CAPACITY, chunk::RUN, histogram::Histogram, rank::*, scratch::*,
        search::*, tally::Tally, window::Window,
    },
};
use cubecl::prelude::*;

/// The most tokens that a step can list for a row.
pub const MAX_TOP_N: usize = CAPACITY as usize;

/// Packed rows of `count` tokens and their logprobs.
#[derive(CubeLaunch, CubeType)]
pub struct Top {
    tokens: Box<[u32]>,
    logprobs: Box<[f32]>,
    count: u32,
}

/// Writes logprobs of the distribution in `batch`. The tokens come from `drawn`, or else from the
/// batch's own results.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn write_logprobs<F: Float, N: Size>(
    batch: &Batch<F, N>,
    drawn: ComptimeOption<&[u32]>,
    logprobs: &mut [f32],
    top: ComptimeOption<&mut Top>,
    #[define(F)] _dtype: ElemType,
) {
    // The assembler would take 64, and spill.
    if comptime![batch.config.cube.units == 512 && batch.config.has_entries] {
        limit_registers(128usize);
    }
    await_earlier_kernels();
    let index = grid_row();
    if index >= batch.rows {
        terminate!();
    }
    let row = batch.row(index);
    let result = batch.result(&row);
    let mut searcher = Searcher::new(comptime![batch.config.cube], true);

    let mut token = result.token;
    #[comptime]
    if let ComptimeOption::Some(drawn) = drawn {
        token = drawn[index];
    }
    let key = searcher.keys.max(own_key::<F, N>(batch, &row, token));
    if UNIT_POS == 0 {
        logprobs[index] = probability(&row, &result, key, token, true);
    }

    #[comptime]
    if let ComptimeOption::Some(top) = top {
        let mut listed = 0u32;
        if result.status != INVALID {
            listed = list_best::<F, N>(batch, &row, &result, top.count, &mut searcher);
        }
        for position in range_stepped(UNIT_POS, top.count, CUBE_DIM) {
            let at = index * top.count as usize + position as usize;
            top.tokens[at] = u32::MAX;
            top.logprobs[at] = from_bits(NEG_INFINITY_BITS);
            if position < listed {
                let rank = searcher.candidates.at(position, Tally::zero()).rank;
                top.tokens[at] = rank_token(rank);
                top.logprobs[at] =
                    probability(&row, &result, rank_key(rank), rank_token(rank), true);
            }
        }
    }
}

/// The key of `token` if this unit finds it, among the logits or the adjusted tokens.
#[cube]
pub fn own_key<F: Float, N: Size>(batch: &Batch<F, N>, row: &Row, token: u32) -> u32 {
    let run = batch.runs(row, token - token % RUN as u32, 1usize);
    let mut key = EXCLUDED.runtime();
    #[unroll]
    for position in 0..RUN {
        key = select(run.id(position) == token, key_of(run.bits[position]), key);
    }
    for chunk in range_stepped(batch.dense_chunks + UNIT_POS, row.chunks, CUBE_DIM) {
        if batch.chunk_token(row, chunk) == token {
            key = max(key, batch.chunk_max(row, chunk));
        }
    }
    key
}

/// Sorts the best `count` kept tokens into the candidates, and returns how many there are.
#[cube]
fn list_best<F: Float, N: Size>(
    batch: &Batch<F, N>,
    row: &Row,
    result: &RowResult,
    count: u32,
    searcher: &mut Searcher,
) -> u32 {
    let (scale, goal) = (result.scale(row), Tally::top(count));
    let mut histogram = Histogram::new(comptime![batch.config.bins], comptime![batch.config.cube]);
    histogram.clear();
    sync_cube();
    let threshold = batch.threshold(row, scale, goal, &mut histogram, &mut searcher.prefix_sum);
    let top = best_rank(result.maximum);
    let mut window = Window {
        top,
        bottom: max(worst_rank(threshold), result.pivot),
        before: Tally::zero(),
        count: 0,
    };
    let last = searcher.find::<F, N>(batch, row, scale, &mut window, goal);
    // A window that had to be narrowed no longer starts at the max.
    if window.before.count > 0 {
        window.top = top;
        window.bottom = last.rank;
        window.count = searcher.gather::<F, N>(batch, row, &window);
        searcher.candidates.sort(window.count, scale, comptime![batch.config.cube]);
    }
    min(window.count, count)
}
