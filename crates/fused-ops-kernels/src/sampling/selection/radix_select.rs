//! Finds the pivot and the token of each wide row, by radix select.

use super::{
    batch::*,
    binning::Binning,
    candidates::Found,
    finish::{Draws, finish_row},
    histogram::Histogram,
    rank::*,
    scratch::*,
    search::*,
    tally::*,
};
use crate::common::dependent_launch::await_earlier_kernels;
use crate::common::grid::grid_row;
use cubecl::prelude::*;

// The searches of a row, in order. Each reads the row again, so most are skipped.
const TOP_K: u32 = 0;
/// Rejection sampling: draws from the whole bins that cover the nucleus, and accepts a token that
/// top-p would keep. The draw is exact, and nearly always spares the search for the pivot.
const TRIAL_DRAW: u32 = 1;
const TOP_P: u32 = 2;
const DRAW: u32 = 3;

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn radix_select<F: Float, N: Size>(
    batch: &mut Batch<F, N>,
    draws: ComptimeOption<&mut Draws>,
    parts: u32,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let index = grid_row();
    if index >= batch.rows {
        terminate!();
    }
    let mut row = batch.row(index);
    let mut result = batch.result(&row);
    if result.status == WIDE {
        search_row::<F, N>(&*batch, &row, parts, &mut result);
        if UNIT_POS == 0 {
            batch.set_result(&row, &result);
        }
        // Read again, so that it holds no registers through the search.
        row.slot = batch.row(index).slot;
    }
    #[comptime]
    if let ComptimeOption::Some(draws) = draws {
        finish_row::<F, N>(batch, &row, &result, draws);
    }
}

#[cube]
fn search_row<F: Float, N: Size>(
    batch: &Batch<F, N>,
    row: &Row,
    parts: u32,
    result: &mut RowResult,
) {
    let config = comptime![batch.config];
    let scale = result.scale(row);
    let binning = Binning::new(row, result.maximum, rank_key(result.pivot), comptime![config.bins]);
    let mut searcher = Searcher::new(comptime![config.cube], batch.has_bitmaps());
    let mut histogram = Histogram::new(comptime![config.bins], comptime![config.cube]);
    batch.load_histogram(row, parts, &mut histogram);
    sync_cube();

    let mut undrawn = comptime![config.draws].runtime();
    // A loop, so that the search is compiled once.
    for stage in TOP_K..DRAW + 1 {
        let mut goal = Tally::never();
        let mut wanted = true;
        if stage == TOP_K && !row.uses_full_mass() {
            goal.count = select(row.top_k > 0, row.top_k, goal.count);
        } else if stage == TRIAL_DRAW && undrawn && row.has_top_p() {
            let last =
                histogram.locate(&mut searcher.prefix_sum, Tally::zero(), result.nucleus(row));
            let cover = min(last.before.mass + last.inside.mass, result.mass);
            goal = Tally::draw(cover, high_word(row.random));
        } else if stage == TOP_P && row.has_top_p() && (undrawn || comptime![config.needs_pivot]) {
            goal = result.nucleus(row);
        } else if stage == DRAW && undrawn {
            goal = Tally::draw(result.mass, row.random as u32);
        } else {
            wanted = false;
        }

        if wanted {
            let bin = histogram.locate(&mut searcher.prefix_sum, Tally::zero(), goal);
            // A filter whose goal is never met keeps all that is above the floor.
            let mut found = Found { rank: result.pivot, before: 0, through: bin.before.mass };
            if bin.index < comptime![config.bins] {
                let mut window = binning.window(&bin);
                found = searcher.find::<F, N>(batch, row, scale, &mut window, goal);
            }
            if stage == TOP_K || stage == TOP_P {
                result.pivot = found.rank;
                result.mass = found.through;
            } else if stage == DRAW || found.before < result.nucleus(row).mass {
                result.token = rank_token(found.rank);
                undrawn = false;
            }
        }
    }
    result.status = DONE;
}
