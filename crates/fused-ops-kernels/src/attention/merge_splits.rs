//! The split-K reduction, alone or with the quantiser that follows it in an FP8 model.

use super::merge::{Partials, Place};
use crate::{
    common::{
        cast::rounded, dependent_launch::await_earlier_kernels, grid::*, reduce::LaneSet, view::*,
    },
    quantize::target::{Target, unrolls},
};
use cubecl::prelude::*;

/// A row of the grid takes every few tokens, and passes over those with one range.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn merge_splits<F: Float, N: Size>(
    output: &mut Strided<F, N>,
    partials: &mut Partials<N>,
    most_ranges: usize,
    #[comptime] vectors: usize,
    #[comptime] lanes: LaneSet,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    for token in range_stepped(CUBE_POS_Y as usize, partials.tokens, CUBE_COUNT_Y as usize) {
        let (first, end) = partials.ranges(token, most_ranges);
        if end > first + 1 {
            let place = place_in(token, partials.heads(), vectors, lanes);
            let result = partials.merged(&place, first, end, vectors, lanes);
            if place.stores {
                output.store(place.coord, place.vector, result);
            }
        }
    }
}

/// A row of the grid takes a token, and a cube `items` of its vectors, which are whole blocks. `output` has the
/// tokens with one range, and does not get the others. Those are rounded as if it did, so the codes are those of
/// separate launches.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn merge_and_quantize<F: Float, N: Size>(
    output: &Strided<F, N>,
    partials: &mut Partials<N>,
    target: &mut Target,
    most_ranges: usize,
    #[comptime] vectors: usize,
    #[comptime] items: usize,
    #[comptime] lanes: LaneSet,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (token, unit) = (CUBE_POS_Y as usize, UNIT_POS as usize);
    let place = place_in(token, partials.heads(), vectors, lanes);
    let (first, end) = partials.ranges(token, most_ranges);
    let result = if end > first + 1 {
        rounded::<F, N>(partials.merged(&place, first, end, vectors, lanes))
    } else {
        output.load(place.coord, place.vector)
    };
    let mut results = Shared::<[Vector<f32, N>]>::new_slice(items);
    if place.lane == 0 {
        results[item_of(unit, lanes)] = result;
    }
    sync_cube();

    let (length, vector_size) = (comptime![target.run], N::value());
    let (per_run, runs) =
        (comptime![length / vector_size], comptime![items * vector_size / length]);
    if unit < comptime![runs.next_multiple_of((lanes.spacing * lanes.count) as usize)] {
        let mut values = Array::<Vector<f32, N>>::new(per_run);
        #[unroll(unrolls(length))]
        for index in 0..per_run {
            values[index] = results[unit % runs * per_run + index];
        }
        let row = select(unit < runs, token, target.rows);
        target.write::<N>(row, CUBE_POS_X as usize * runs + unit % runs, &values);
    }
}

/// Adjacent lanes take adjacent vectors, of `heads` with `vectors` each.
#[cube]
fn place_in(
    token: usize,
    heads: usize,
    #[comptime] vectors: usize,
    #[comptime] lanes: LaneSet,
) -> Place {
    let (unit, items) = (row_unit() as usize, heads * vectors);
    let wanted = item_of(unit, lanes);
    let item = min(wanted, items - 1);
    let lane = unit / comptime![lanes.spacing as usize] % comptime![lanes.count as usize];
    let coord = RowCoord { token, head: item / vectors };
    Place { coord, vector: item % vectors, lane, stores: lane == 0 && wanted < items }
}

#[cube]
fn item_of(unit: usize, #[comptime] lanes: LaneSet) -> usize {
    let (spacing, count) = (comptime![lanes.spacing as usize], comptime![lanes.count as usize]);
    unit / comptime![spacing * count] * spacing + unit % spacing
}
