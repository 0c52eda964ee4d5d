//! The logprob of each row's token, and its best few tokens.

use crate::{
    common::{
        dependent_launch::await_earlier_kernels, extension::attribute::limit_registers,
        grid::grid_row,
    },
    sampling::selection::{
        batch::*, chunk::RUN, histogram::Histogram, probability::probability, rank::*, scratch::*,
        search::*, tally::Tally, top::Top, window::Window,
    },
};
use cubecl::prelude::*;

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
    if comptime![batch.config.cube.units == 512] {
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
    let mut key = own_key::<F, N>(batch, &row, token);
    if comptime![batch.config.has_entries] {
        key = searcher.keys.max(key);
    }
    if UNIT_POS == 0 {
        logprobs[index] = probability(&row, &result, key, token, true);
    }

    #[comptime]
    if let ComptimeOption::Some(top) = top {
        if result.status != LISTED {
            let mut len = 0u32;
            if result.status != INVALID {
                len = list_best::<F, N>(batch, &row, &result, top.count, &mut searcher);
            }
            top.write(&row, &result, &searcher.candidates, len);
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

/// Sorts at least the best `count` kept tokens into the candidates, and returns how many it sorted.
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
    let maxima = batch.maxima(row);
    let threshold =
        batch.threshold(row, &maxima, scale, goal, &mut histogram, &mut searcher.prefix_sum);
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
    window.count
}
