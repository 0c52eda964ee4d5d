//! A consumer warpgroup's way through the cube's tiles. `plane` counts from the first consumer.

use super::{halves, ring::*, scaled, schedule::*, shape::*, split::*, store::*};
use crate::{
    common::hopper::{
        barrier,
        pipeline::Cursor,
        wgmma::{Accumulators, GROUP_ROWS},
    },
    gemm::{
        Format,
        epilogue::Epilogue,
        groups::{Grouping, NONE},
        tiling::Tiling,
    },
};
use cubecl::prelude::*;

#[cube]
pub fn consume<O: Float>(
    epilogue: &mut Epilogue<O>,
    ring: &Ring,
    tiling: &Tiling,
    plane: u32,
    #[comptime] format: Format,
    #[comptime] plan: Hopper,
) {
    let mut cursor = Cursor::start();
    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        let origin = own_origin(tiling, tile, plan);
        let mut sums = biases::<O>(&*epilogue, origin.output, split_rank(plan) == 0, plan);
        sum_tile(&mut sums, ring, &mut cursor, tiling.blocks, plane, format, plan);
        if comptime![plan.splits] {
            reduce(&mut sums, ring, plane, plan);
        }
        if keeps_sums(plane, plan) {
            let token = (origin.token + own_place(plane)) as u32;
            store_tile::<O>(epilogue, &sums, ring, token, origin.output, plane, plan);
        }
    }
}

/// The same for a grouped GEMM. A warpgroup with no rows leaves the tensor cores to the other.
#[cube]
pub fn consume_gathered<O: Float>(
    epilogue: &mut Epilogue<O>,
    ring: &Ring,
    tiling: &Tiling,
    grouping: &Grouping,
    plane: u32,
    #[comptime] format: Format,
    #[comptime] plan: Hopper,
) {
    let mut cursor = Cursor::start();
    let (mut next_group, mut next_row) = look_up(tiling, grouping, first_tile(plan), plane, plan);
    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        let group = plane_broadcast(next_group, 0u32);
        let token = plane_shuffle(next_row, UNIT_POS % PLANE_TOKENS as u32);
        let has_rows = plane_broadcast(next_row, 31u32) != NONE;
        if grouping.is_end(group) {
            break;
        }
        // A tile ahead, so that no instruction waits for these loads.
        let next = look_up(tiling, grouping, tile + tile_step(plan), plane, plan);
        next_group = next.0;
        next_row = next.1;
        if group != NONE && has_rows {
            let mut sums = Accumulators::zeros(comptime![plan.outputs]);
            sum_tile(&mut sums, ring, &mut cursor, tiling.blocks, plane, format, plan);
            store_tile::<O>(epilogue, &sums, ring, token, tiling.origin(tile).output, plane, plan);
        } else if group != NONE {
            for _ in 0..tiling.blocks {
                ring.pipeline.wait_full(&cursor);
                barrier::sync_lanes();
                ring.pipeline.release(&cursor);
                ring.pipeline.advance(&mut cursor);
            }
        }
    }
}

/// A tile's group, and a row: one of the plane's in its first 16 lanes, and its warpgroup's first in the others.
#[cube]
fn look_up(
    tiling: &Tiling,
    grouping: &Grouping,
    tile: usize,
    plane: u32,
    #[comptime] plan: Hopper,
) -> (u32, u32) {
    let (height, is_own) = (comptime![plan.tokens], UNIT_POS % 32 < PLANE_TOKENS as u32);
    let place = select(is_own, own_place(plane), plane as usize / 4 * GROUP_ROWS);
    let number = tiling.origin(tile).token / height;
    (grouping.group(number, height), grouping.row(number, place, height))
}

/// In the tile, of the token that this lane has for [`store_tile`].
#[cube]
fn own_place(plane: u32) -> usize {
    plane as usize * PLANE_TOKENS + UNIT_POS as usize % PLANE_TOKENS
}

#[cube]
fn sum_tile(
    sums: &mut Accumulators,
    ring: &Ring,
    cursor: &mut Cursor,
    blocks: usize,
    plane: u32,
    #[comptime] format: Format,
    #[comptime] plan: Hopper,
) {
    if comptime![plan.feed == Feed::Blocks] {
        scaled::sum_tile(sums, ring, cursor, blocks, plane, plan);
    } else {
        halves::sum_tile(sums, ring, cursor, blocks, plane, format, plan);
    }
}
