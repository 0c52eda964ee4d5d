//! The producer of a grouped GEMM. All its planes fill each stage together, as each unit looks up a few of
//! the tile's tokens.

use super::{halves::*, ring::*, scaled::*, schedule::*, shape::*};
use crate::{
    common::{
        assembly::global_address,
        blocks::{BLOCK, CHUNK, CHUNKS, chunk_index},
        hopper::{copy, pipeline::Cursor, tensor_map, wgmma::GROUP_UNITS},
    },
    gemm::{
        groups::{Grouping, NONE},
        operand::Operand,
        tiling::Tiling,
    },
};
use cubecl::prelude::*;

/// The tokens of a block that the producer copies at once.
const STEP_TOKENS: usize = GROUP_UNITS / CHUNKS;

#[cube]
#[allow(clippy::too_many_arguments, reason = "the kernel's own")]
pub fn produce(
    activations: &Operand,
    weights: &Operand,
    maps: &[u32],
    ring: &Ring,
    tiling: &Tiling,
    grouping: &Grouping,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let (mut cursor, mut map) = (Cursor::start(), 0u64);
    if comptime![plan.feed == Feed::Boxes] {
        if plane < 2 {
            map = publish_map(maps, ring, plane);
        }
    }
    let (height, width) = (comptime![plan.tokens], comptime![plan.outputs]);
    // Planes take halves of the weights, or quarters if they copy by chunks.
    let rows = comptime![width / if plan.feed == Feed::Chunks { PRODUCER_PLANES } else { 2 }];
    let (column, unit) = (plane as usize * rows, UNIT_POS as usize);
    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        let origin = tiling.origin(tile);
        let group = grouping.group(origin.token / height, height);
        let tokens = Tokens::new(activations, grouping, origin.token / height, plan);
        let group_start = group as usize * grouping.weight_rows;
        let first = group_start + tiling.weight_row(origin.output, column, width);
        let scale = scale_index(weights, tiling, group_start, origin.output, unit, plan);
        for block in 0..select(group == NONE, 0, tiling.blocks) {
            let (stage, full) = (ring.codes(&cursor), ring.pipeline.full_barrier(&cursor));
            let target = stage + ((height + column) * BLOCK) as u32;
            ring.pipeline.wait_empty(&cursor);
            if comptime![plan.feed == Feed::Chunks] {
                copy_rows(target, weights, block, first, rows);
            } else if plane < 2 {
                if comptime![plan.feed == Feed::Boxes] {
                    let (corner, bytes) = (corner(block, first), comptime![(rows * BLOCK) as u32]);
                    tensor_map::copy_box(target, map, corner, full, bytes, 0u32, false);
                } else {
                    let start = min(first, weights.rows);
                    let bytes = (min(weights.rows - start, rows.runtime()) * BLOCK) as u32;
                    let source = global_address(&weights.codes)
                        + (block * weights.rows + start) as u64 * BLOCK as u64;
                    let is_read_once = comptime![tiling.reads_weights_once];
                    copy::bulk(target, source, bytes, full, bytes, 0u32, is_read_once, false);
                }
            }
            tokens.copy(stage, activations, block);
            if comptime![plan.feed == Feed::Blocks] {
                let scales = ring.scales(&cursor) + UNIT_POS * 4;
                if tokens.scaled != NONE {
                    copy_scale(scales, activations, block, tokens.scaled as usize);
                }
                if unit < comptime![plan.weight_scales()] {
                    copy_scale(scales + comptime![height as u32 * 4], weights, block, scale);
                }
            }
            copy::arrive_after_chunks(full);
            ring.pipeline.advance(&mut cursor);
        }
        if grouping.is_end(group) {
            break;
        }
    }
    copy::await_chunks();
}

/// A unit's share of a tile's tokens: one chunk of a token in each step. Places with no token are not fetched.
/// What the stage holds there reaches no stored sum.
#[derive(CubeType)]
struct Tokens {
    /// In the first block, of the chunk for FP8, and otherwise of the row.
    starts: Array<usize>,
    /// Those that have a token, which are the first.
    steps: usize,
    /// The row whose scales this unit fetches, or [`NONE`].
    scaled: u32,
    #[cube(comptime)]
    height: usize,
}

#[cube]
impl Tokens {
    fn new(
        activations: &Operand,
        grouping: &Grouping,
        tile: usize,
        #[comptime] plan: Hopper,
    ) -> Tokens {
        let (height, unit) = (comptime![plan.tokens], UNIT_POS as usize);
        let (mut starts, mut steps) = (Array::new(comptime![height / STEP_TOKENS]), 0usize);
        #[unroll]
        for step in 0..comptime![height / STEP_TOKENS] {
            let row = grouping.row(tile, unit / CHUNKS + step * STEP_TOKENS, height);
            let input = (row / grouping.rows_per_input as u32) as usize;
            starts[step] = if comptime![activations.format.is_scaled()] {
                chunk_index(activations.rows, 0usize, input, unit % CHUNKS)
            } else {
                input * activations.pitch
            };
            steps += usize::cast_from(row != NONE);
        }
        let row = grouping.row(tile, unit % height, height);
        let scaled =
            select(row != NONE && unit < height, row / grouping.rows_per_input as u32, NONE);
        Tokens { starts, steps, scaled, height }
    }

    fn copy(&self, stage: u32, activations: &Operand, block: usize) {
        let (row, chunk) = (UNIT_POS as usize / CHUNKS, UNIT_POS as usize % CHUNKS);
        let target = stage + (row * BLOCK + (chunk ^ (row % CHUNKS)) * CHUNK) as u32;
        let (mut skipped, mut valid) =
            (block * activations.rows * CHUNKS, comptime![CHUNK as u32].runtime());
        if comptime![!activations.format.is_scaled()] {
            let column = block * CHUNKS + chunk;
            skipped = min(column, activations.chunks - 1);
            valid = select(column < activations.chunks, CHUNK as u32, 0);
        }
        let base = global_address(&activations.codes) + skipped as u64 * CHUNK as u64;
        #[unroll]
        for step in 0..comptime![self.height / STEP_TOKENS] {
            if step < self.steps {
                let source = base + self.starts[step] as u64 * CHUNK as u64;
                copy::chunk(target + comptime![(step * STEP_TOKENS * BLOCK) as u32], source, valid);
            }
        }
    }
}
