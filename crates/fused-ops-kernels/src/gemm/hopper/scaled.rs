//! The producer and the consumer for FP8. Each producer plane issues one of a stage's four copies:
//! the tokens' codes, the weights' codes, the tokens' scales or the weights' scales.

use super::{ring::*, schedule::*, shape::*};
use crate::{
    common::{
        assembly::{global_address, load_shared},
        blocks::{BLOCK, SCALE_ROWS},
        hopper::{
            barrier, copy,
            pipeline::Cursor,
            wgmma::{self, Accumulators, Operands, STEP_OFFSET, STEPS},
        },
    },
    gemm::{operand::Operand, tiling::*},
};
use cubecl::prelude::*;

/// A unit's accumulators for the outputs that share a scale.
const SUMS_PER_SCALE: usize = 16;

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
    let (is_weights, is_scales) = (plane % 2 == 1, plane >= 2);
    let array = if is_weights {
        Source::of(weights, is_scales)
    } else {
        Source::of(activations, is_scales)
    };

    // A tile takes a run of each block's items. A cube fetches all its own scales.
    let (tokens, outputs) = (comptime![plan.tokens], comptime![plan.outputs]);
    let run = select(is_weights, select(is_scales, WINDOW_SCALES, outputs), tokens);
    let of_codes = Share::of(is_weights, plan);
    let share = select(is_scales, run, of_codes.rows);
    let skipped = select(is_scales, 0, of_codes.skipped);
    let own = 1u32 << (CUBE_POS_X % comptime![plan.cluster_cubes() as u32]);
    let cubes = select(is_scales, own, of_codes.cubes);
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
            ring.pipeline.wait_empty(&cursor);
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
                ring.pipeline.full_barrier(&cursor),
                expected,
                cubes,
                multicasts,
            );
            ring.pipeline.advance(&mut cursor);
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
            len: select(is_scales, operand.pitch, operand.rows),
            item_bytes: select(is_scales, 4u32, BLOCK as u32),
        }
    }
}

/// Sums each block on its own, and adds it with its scales. `plane` counts from the first consumer.
#[cube]
pub fn sum_tile(
    sums: &mut Accumulators,
    ring: &Ring,
    cursor: &mut Cursor,
    blocks: usize,
    origin: Origin,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let (scale_groups, count) = (comptime![plan.scale_groups()], comptime![sums.count]);
    let own_token = plane * PLANE_TOKENS as u32 + UNIT_POS % 32 / 4;
    let first_scale = (origin.output / SCALE_ROWS % WINDOW_SCALES + comptime![plan.tokens]) as u32;
    for _ in 0..blocks {
        let ((tokens, weights), scales) =
            (ring.matrix_offsets(&*cursor, plane), ring.scales(&*cursor));
        ring.pipeline.wait_full(&*cursor);
        // Before the instructions, or the assembler may hold the last of them back for these loads.
        let mut weight_scales = Array::<f32>::new(scale_groups);
        #[unroll]
        for group in 0..scale_groups {
            weight_scales[group] = load_shared(scales + (first_scale + group as u32) * 4);
        }
        let mut token_scales = Array::<f32>::new(2usize);
        #[unroll]
        for row in 0..2usize {
            token_scales[row] = load_shared(scales + (own_token + row as u32 * 8) * 4);
        }

        let (mut products, fp8) =
            (Accumulators::zeros(comptime![plan.outputs]), comptime![Operands::Fp8]);
        wgmma::fence();
        #[unroll]
        for step in 0..STEPS as u32 {
            let left = wgmma::descriptor(tokens + step * STEP_OFFSET);
            let right = wgmma::descriptor(weights + step * STEP_OFFSET);
            if comptime![step == 0] {
                products.multiply(left, right, fp8);
            } else {
                products.multiply_add::<u64>(left, right, fp8);
            }
        }
        wgmma::commit();
        products.wait(0usize);
        ring.pipeline.release(&*cursor);
        ring.pipeline.advance(cursor);
        #[unroll]
        for index in 0..count {
            let scale = weight_scales[index / SUMS_PER_SCALE] * token_scales[index / 2 % 2];
            sums.values[index] = fma(products.values[index], scale, sums.values[index]);
        }
    }
}
