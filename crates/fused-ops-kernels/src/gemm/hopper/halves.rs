//! The producers and the consumer for plain rows of 16-bit floats.

use super::{ring::*, schedule::*, shape::*};
use crate::{
    common::{
        assembly::{global_address, output_address},
        blocks::{BLOCK, CHUNK, CHUNKS},
        hopper::{
            barrier, copy,
            pipeline::Cursor,
            tensor_map::{self, MAP_BYTES, Matrix},
            wgmma::{self, Accumulators, STEP_OFFSET, STEPS},
        },
    },
    gemm::{Format, operand::Operand, tiling::Tiling},
};
use cubecl::prelude::*;

/// The rows of a block that a plane copies at once.
const PLANE_ROWS: usize = 32 / CHUNKS;

/// The producer planes take turns to fill a whole stage.
#[cube]
pub fn copy_chunks(
    activations: &Operand,
    weights: &Operand,
    ring: &Ring,
    tiling: &Tiling,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let (mut cursor, mut block) = (Cursor::at(plane), plane as usize);
    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        let origin = own_origin(tiling, tile, plan);
        while block < tiling.blocks {
            let target = ring.codes(&cursor);
            ring.pipeline.wait_empty(&cursor);
            let second = target + comptime![(plan.tokens * BLOCK) as u32];
            let rows = comptime![plan.outputs / plan.weight_copies()];
            #[unroll]
            for part in 0..comptime![plan.weight_copies()] {
                let first = tiling.weight_row(origin.output, part * rows, comptime![plan.outputs]);
                copy_rows(second + (part * rows * BLOCK) as u32, weights, block, first, rows);
            }
            copy_rows(target, activations, block, origin.token, comptime![plan.tokens]);
            copy::arrive_after_chunks(ring.pipeline.full_barrier(&cursor));
            ring.pipeline.advance_by(&mut cursor, PRODUCER_PLANES);
            block += PRODUCER_PLANES;
        }
        block -= tiling.blocks;
    }
}

/// Rows past the edge are not fetched. What the stage holds there reaches no stored sum.
#[cube]
pub fn copy_rows(
    target: u32,
    operand: &Operand,
    block: usize,
    first: usize,
    #[comptime] rows: usize,
) {
    let (row, chunk) = (UNIT_POS as usize % 32 / CHUNKS, UNIT_POS as usize % CHUNKS);
    let (column, row_bytes) = (block * CHUNKS + chunk, operand.pitch as u64 * CHUNK as u64);
    let valid = select(column < operand.chunks, CHUNK as u32, 0);
    let source = global_address(&operand.codes)
        + (first + row) as u64 * row_bytes
        + (min(column, operand.chunks - 1) * CHUNK) as u64;
    let remaining = operand.rows - min(first + row, operand.rows);
    #[unroll]
    for step in 0..comptime![rows / PLANE_ROWS] {
        let (skipped, swizzle) = (step * PLANE_ROWS, row + step % 2 * PLANE_ROWS);
        let place = (row + skipped) * BLOCK + (chunk ^ swizzle) * CHUNK;
        if skipped < remaining {
            copy::chunk(target + place as u32, source + skipped as u64 * row_bytes, valid);
        }
    }
}

/// The first plane has the tokens, and the second the weights. If the plan gathers, both have the weights.
#[cube]
pub fn draft_maps(
    activations: &Operand,
    weights: &Operand,
    ring: &Ring,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    if plane < 2 {
        let is_weights = plane == 1 || comptime![plan.gathers].runtime();
        let addresses = (global_address(&weights.codes), global_address(&activations.codes));
        let pitch = max(select(is_weights, weights.pitch, activations.pitch), weights.chunks);
        let matrix = Matrix {
            address: select(is_weights, addresses.0, addresses.1),
            rows: select(is_weights, weights.rows, activations.rows) as u32,
            columns: (weights.chunks * CHUNK / 2) as u32,
            row_bytes: pitch as u64 * CHUNK as u64,
        };
        let copies = select(is_weights, comptime![plan.weight_copies()], 1);
        let rows = Share::of(is_weights, plan).rows / copies;
        tensor_map::draft(ring.draft(plane), &matrix, rows as u32);
    }
}

/// Returns the address of the plane's map, after [`draft_maps`].
#[cube]
pub fn publish_map(maps: &[u32], ring: &Ring, plane: u32) -> u64 {
    let map = output_address(maps) + ((CUBE_POS_X * 2 + plane) * MAP_BYTES as u32) as u64;
    tensor_map::publish(ring.draft(plane), map);
    map
}

/// After [`draft_maps`].
#[cube]
pub fn copy_boxes(
    maps: &[u32],
    ring: &Ring,
    tiling: &Tiling,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    if plane < 2 {
        let map = publish_map(maps, ring, plane);
        let (is_weights, tokens) = (plane == 1, comptime![plan.tokens]);
        let (share, outputs) = (Share::of(is_weights, plan), comptime![plan.outputs]);
        let offset = ((select(is_weights, tokens, 0) + share.skipped) * BLOCK) as u32;
        let rows = comptime![outputs / plan.weight_copies()];
        let expected = (select(is_weights, rows, tokens) * BLOCK) as u32;
        // Boxes past the last input are filled with zeros.
        let skipped = split_rank(plan) * tiling.blocks;
        let mut cursor = Cursor::start();
        for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
            let origin = own_origin(tiling, tile, plan);
            let of_weights = tiling.weight_row(origin.output, share.skipped, outputs);
            let row = select(is_weights, of_weights, origin.token + share.skipped);
            for block in 0..tiling.blocks {
                ring.pipeline.wait_empty(&cursor);
                #[unroll]
                for part in 0..comptime![plan.weight_copies()] {
                    if comptime![part == 0].runtime() || is_weights {
                        tensor_map::copy_box(
                            ring.codes(&cursor) + offset + (part * rows * BLOCK) as u32,
                            map,
                            corner(skipped + block, row + part * tiling.half),
                            ring.pipeline.full_barrier(&cursor),
                            expected,
                            share.cubes,
                            comptime![plan.cluster_cubes() > 1],
                        );
                    }
                }
                ring.pipeline.advance(&mut cursor);
            }
        }
    }
}

/// Of the box that has a block of the rows from `row` on.
#[cube]
pub fn corner(block: usize, row: usize) -> Vector<u32, Const<2>> {
    tensor_map::corner((block * BLOCK / 2) as u32, row as u32)
}

/// A block's instructions are issued before those of the one before have ended.
#[cube]
pub fn sum_tile(
    sums: &mut Accumulators,
    ring: &Ring,
    cursor: &mut Cursor,
    blocks: usize,
    plane: u32,
    #[comptime] format: Format,
    #[comptime] plan: Hopper,
) {
    let operands = comptime![format.operands()];
    let (mut previous, mut block) = (Cursor::start(), 0usize);
    sums.pin();
    loop {
        let (tokens, weights) = ring.matrix_offsets(&*cursor, plane);
        ring.pipeline.wait_full(&*cursor);
        if comptime![plan.feed == Feed::Chunks || plan.gathers] {
            barrier::fence_async_proxy();
        }
        wgmma::fence();
        #[unroll]
        for step in 0..STEPS as u32 {
            let left = wgmma::descriptor(tokens + step * STEP_OFFSET);
            let right = wgmma::descriptor(weights + step * STEP_OFFSET);
            sums.multiply_add::<u64>(left, right, operands);
        }
        wgmma::commit();
        sums.wait(1usize);
        ring.pipeline.release_unless_zero(&previous, block as u32);
        previous.stage = cursor.stage;
        ring.pipeline.advance(cursor);
        block += 1;
        if block >= blocks {
            break;
        }
    }
    sums.wait(0usize);
    ring.pipeline.release(&previous);
}
