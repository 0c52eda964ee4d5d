//! The producer warpgroup, whose TMA copies fill the ring. Each of its planes issues one of a
//! stage's four: the tokens' codes, the weights' codes, the tokens' scales or the weights' scales.

use super::{ring::*, shape::*};
use crate::{
    common::{
        assembly::global_address,
        blocks::{BLOCK, SCALE_ROWS},
        hopper::{barrier, copy},
    },
    gemm::{operand::Operand, tiling::*},
};
use cubecl::prelude::*;

/// The cube's coordinates in its cluster, along the tokens and along the outputs.
#[cube]
fn cluster_coord(#[comptime] plan: Hopper) -> (usize, usize) {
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
pub fn own_origin(tiling: &Tiling, tile: usize, #[comptime] plan: Hopper) -> Origin {
    let origin = tiling.origin(tile);
    let (down, across) = cluster_coord(plan);
    Origin {
        token: origin.token + down * comptime![plan.tokens()],
        output: origin.output + across * comptime![plan.outputs],
    }
}

/// Issues the copies of `plane`, for all the cube's tiles.
#[cube]
pub fn produce(
    activations: &Operand,
    weights: &Operand,
    ring: &Ring,
    tiling: &Tiling,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let (tall, wide) = (comptime![plan.cluster[0]], comptime![plan.cluster[1]]);
    let (down, across) = cluster_coord(plan);
    let (is_weights, is_scales) = (plane % 2 == 1, plane >= 2);
    let array = if is_weights {
        Source::of(weights, is_scales)
    } else {
        Source::of(activations, is_scales)
    };

    // A tile takes a run of each block's items. Of codes, this cube fetches only its share of the
    // run, and multicasts that to each cube that has the same run.
    let (tokens, outputs) = (comptime![plan.tokens()], comptime![plan.outputs]);
    let run = select(is_weights, select(is_scales, WINDOW_SCALES, outputs), tokens);
    let share = select(is_scales, run, select(is_weights, outputs / tall, tokens / wide));
    let skipped = select(is_scales, 0, select(is_weights, down, across) * share);
    let same_outputs = comptime![(1u32 << tall) - 1].runtime() << (across * tall) as u32;
    let same_tokens = comptime![(0..wide).map(|cube| 1u32 << (cube * tall)).sum::<u32>()].runtime()
        << down as u32;
    let own = 1u32 << (across * tall + down) as u32;
    let cubes = select(is_scales, own, select(is_weights, same_outputs, same_tokens));
    let offset = (select(is_weights, tokens, 0) + skipped) as u32 * array.item_bytes;

    let mut cursor = Cursor::start();
    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        let origin = own_origin(tiling, tile, plan);
        let window = origin.output / SCALE_ROWS / WINDOW_SCALES * WINDOW_SCALES;
        let first = select(is_weights, select(is_scales, window, origin.output), origin.token);
        // Items past the edge are not fetched. What the stage holds there reaches no stored sum.
        let start = min(first + skipped, array.len);
        let expected = min(array.len - min(first, array.len), run) as u32 * array.item_bytes;
        let bytes = min(array.len - start, share) as u32 * array.item_bytes;
        let mut source = array.address + start as u64 * array.item_bytes as u64;
        for _ in 0..tiling.blocks {
            let target = select(is_scales, ring.scales(&cursor), ring.codes(&cursor)) + offset;
            let multicasts = comptime![plan.cluster_cubes() > 1];
            ring.wait_empty(&cursor);
            // The stage's previous scales were read by ordinary loads, so they need a proxy fence.
            // Codes need none, as `wgmma` reads them through the async proxy, like the copies. Nor
            // does a load after a copy, whose completion acts as one.
            if is_scales {
                barrier::fence_async_proxy();
            }
            copy::bulk(
                target,
                source,
                bytes,
                ring.full_barrier(&cursor),
                expected,
                cubes,
                multicasts,
            );
            ring.advance(&mut cursor);
            source += array.len as u64 * array.item_bytes as u64;
        }
    }
}

/// An operand's rows of codes or its scales, as `[blocks, len]` items.
#[derive(CubeType, CubeTypeMut)]
struct Source {
    address: u64,
    len: usize,
    item_bytes: u32,
}

#[cube]
impl Source {
    fn of(operand: &Operand, is_scales: bool) -> Source {
        let (codes, scales) = (global_address(&operand.codes), global_address(&operand.scales));
        Source {
            address: select(is_scales, scales, codes),
            len: select(is_scales, operand.scale_pitch, operand.rows),
            item_bytes: select(is_scales, 4u32, BLOCK as u32),
        }
    }
}
