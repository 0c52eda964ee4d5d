//! The copies that fill the ring. Each plane of the first warpgroup issues one of a stage's four: the
//! tokens' codes, the weights' codes, the tokens' scales or the weights' scales.

use super::{ptx, ring::*, shape::*};
use crate::{
    blocks::{BLOCK, SLAB},
    gemm::{operand::Operand, tiling::*},
};
use cubecl::prelude::*;

/// The cube's place in its cluster, along the tokens and along the outputs.
#[cube]
fn cluster_place(#[comptime] plan: Hopper) -> (usize, usize) {
    let rank = CUBE_POS_X as usize % comptime![plan.cluster_cubes()];
    (rank % comptime![plan.cluster[0]], rank / comptime![plan.cluster[0]])
}

/// The first of the cluster's tiles.
#[cube]
pub fn first_tile(#[comptime] plan: Hopper) -> usize {
    CUBE_POS_X as usize / comptime![plan.cluster_cubes()]
}

/// From one of the cluster's tiles to its next.
#[cube]
pub fn tile_step(#[comptime] plan: Hopper) -> usize {
    CUBE_COUNT_X as usize / comptime![plan.cluster_cubes()]
}

/// The cube's own part of its cluster's tile. It may lie wholly past the edge.
#[cube]
pub fn own_corner(tiling: &Tiling, tile: usize, #[comptime] plan: Hopper) -> Corner {
    let corner = tiling.corner(tile);
    let (down, across) = cluster_place(plan);
    Corner {
        token: corner.token + down * comptime![plan.tokens()],
        output: corner.output + across * comptime![plan.outputs],
    }
}

/// One plane's copies. Its array is `[blocks, len]` items, of which each tile takes a run.
#[derive(CubeType)]
pub struct Feed {
    is_weights: bool,
    is_scales: bool,
    array: u64,
    len: usize,
    item_bytes: u32,
    /// The items of a tile.
    run: usize,
    /// The items of a run that this cube fetches: how many, and from which.
    share: usize,
    skipped: usize,
    /// The cubes that get them, as a mask.
    cubes: u32,
    /// Where they go in the first stage, and the bytes from one stage to the next.
    target: u32,
    stride: u32,
    #[cube(comptime)]
    plan: Hopper,
}

/// How far a feed has come, and its next copy.
#[derive(CubeType, CubeTypeMut)]
pub struct Flow {
    cursor: Cursor,
    next_tile: usize,
    blocks_left: usize,
    source: u64,
    bytes: u32,
    /// With what the cluster's other cubes send.
    expected: u32,
}

#[cube]
impl Feed {
    pub fn new(
        activations: &Operand,
        weights: &Operand,
        ring: &Ring,
        plane: u32,
        #[comptime] plan: Hopper,
    ) -> Feed {
        let (tokens, outputs) = (comptime![plan.tokens()], comptime![plan.outputs]);
        let (tall, wide) = (comptime![plan.cluster[0]], comptime![plan.cluster[1]]);
        let (down, across) = cluster_place(plan);
        let (is_weights, is_scales) = (plane % 2 == 1, plane >= 2);

        let code_share = select(is_weights, outputs / tall, tokens / wide);
        let scale_run = select(is_weights, WINDOW_SCALES, tokens);
        let skipped = select(is_scales, 0, select(is_weights, down, across) * code_share);
        let row_mask = comptime![(0..wide).map(|cube| 1u32 << (cube * tall)).sum::<u32>()];
        let column_mask = comptime![(1u32 << tall) - 1];
        let sharers = select(
            is_weights,
            column_mask.runtime() << (across * tall) as u32,
            row_mask.runtime() << down as u32,
        );
        let item_bytes = select(is_scales, 4u32, BLOCK as u32);
        let first_item = select(is_weights, tokens, 0) + skipped;
        let codes = select(
            is_weights,
            ptx::global_address(&weights.codes),
            ptx::global_address(&activations.codes),
        );
        let scales = select(
            is_weights,
            ptx::global_address(&weights.scales),
            ptx::global_address(&activations.scales),
        );
        Feed {
            is_weights,
            is_scales,
            array: select(is_scales, scales, codes),
            len: select(
                is_scales,
                select(is_weights, weights.scale_pitch, activations.scale_pitch),
                select(is_weights, weights.rows, activations.rows),
            ),
            item_bytes,
            run: select(is_scales, scale_run, select(is_weights, outputs, tokens)),
            share: select(is_scales, scale_run, code_share),
            skipped,
            cubes: select(is_scales, 1u32 << (across * tall + down) as u32, sharers),
            target: select(is_scales, ring.scales(&Cursor::start()), ring.codes(&Cursor::start()))
                + first_item as u32 * item_bytes,
            stride: select(
                is_scales,
                comptime![plan.scale_bytes() as u32],
                comptime![plan.code_bytes() as u32],
            ),
            plan,
        }
    }

    pub fn start(&self) -> Flow {
        let next_tile = first_tile(comptime![self.plan]);
        Flow {
            cursor: Cursor::start(),
            next_tile,
            blocks_left: 0,
            source: 0,
            bytes: 0,
            expected: 0,
        }
    }

    /// Issues the next block's copy, if there is one, once its stage is free.
    pub fn issue(&self, flow: &mut Flow, ring: &Ring, tiling: &Tiling) {
        if flow.blocks_left == 0 && flow.next_tile < tiling.tiles {
            self.enter_tile(flow, tiling);
        }
        if flow.blocks_left > 0 {
            ring.wait_emptied(&flow.cursor);
            ptx::copy(
                self.target + flow.cursor.stage * self.stride,
                flow.source,
                flow.bytes,
                ring.filled(&flow.cursor),
                flow.expected,
                self.cubes,
                comptime![self.plan.cluster_cubes() > 1],
            );
            ring.advance(&mut flow.cursor);
            flow.source += self.len as u64 * self.item_bytes as u64;
            flow.blocks_left -= 1;
        }
    }

    /// Items past the edge are not fetched. What the stage holds there reaches no stored sum.
    fn enter_tile(&self, flow: &mut Flow, tiling: &Tiling) {
        let corner = own_corner(tiling, flow.next_tile, comptime![self.plan]);
        let window = corner.output / SLAB / 4 * 4;
        let first =
            select(self.is_weights, select(self.is_scales, window, corner.output), corner.token);
        let start = min(first + self.skipped, self.len);
        flow.expected = min(self.len - min(first, self.len), self.run) as u32 * self.item_bytes;
        flow.bytes = min(self.len - start, self.share) as u32 * self.item_bytes;
        flow.source = self.array + start as u64 * self.item_bytes as u64;
        flow.blocks_left = tiling.blocks;
        flow.next_tile += tile_step(comptime![self.plan]);
    }
}
