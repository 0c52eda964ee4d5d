//! The producer and the consumer for FP8. Each producer plane fetches one of a stage's four parts:
//! the tokens' codes, the weights' codes, the tokens' scales or the weights' scales.

use super::{ring::*, schedule::*, shape::*};
use crate::{
    common::{
        assembly::{eviction_policy, global_address, load_shared},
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
    if plane < 3 {
        copy_in_bulk(activations, weights, ring, tiling, plane, plan);
    } else if UNIT_POS % 32 < comptime![plan.weight_scales() as u32] {
        let mut cursor = Cursor::start();
        for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
            let (origin, number) = (own_origin(tiling, tile, plan), UNIT_POS as usize % 32);
            let index = scale_index(weights, tiling, 0usize, origin.output, number, plan);
            for block in 0..tiling.blocks {
                ring.pipeline.wait_empty(&cursor);
                let target = ring.scales(&cursor) + (comptime![plan.tokens] + number) as u32 * 4;
                copy_scale(target, weights, block, index);
                copy::arrive_after_chunks(ring.pipeline.full_barrier(&cursor));
                ring.pipeline.advance(&mut cursor);
            }
        }
        copy::await_chunks();
    }
}

/// Among a block's scales, of a tile's scale `number`. Its group starts at the row `first`.
#[cube]
pub fn scale_index(
    weights: &Operand,
    tiling: &Tiling,
    first: usize,
    output: usize,
    number: usize,
    #[comptime] plan: Hopper,
) -> usize {
    let column = number * comptime![plan.scale_columns()];
    let row = first + tiling.weight_row(output, column, comptime![plan.outputs]);
    min(row, weights.rows - 1) / SCALE_ROWS
}

#[cube]
pub fn copy_scale(target: u32, operand: &Operand, block: usize, index: usize) {
    let source = global_address(&operand.scales) + (block * operand.pitch + index) as u64 * 4;
    copy::word(target, source);
}

#[cube]
fn copy_in_bulk(
    activations: &Operand,
    weights: &Operand,
    ring: &Ring,
    tiling: &Tiling,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let (is_weights, is_scales) = (plane == 1, plane == 2);
    let array =
        if is_weights { Source::of(weights, false) } else { Source::of(activations, is_scales) };

    // A tile takes a run of each block's items. A cube fetches all its own scales.
    let (tokens, outputs) = (comptime![plan.tokens], comptime![plan.outputs]);
    let (of_codes, copies) = (Share::of(is_weights, plan), comptime![plan.weight_copies()]);
    let run = select(is_weights, comptime![outputs / copies], tokens);
    let share = select(is_scales, run, of_codes.rows / select(is_weights, copies, 1));
    let skipped = select(is_scales, 0, of_codes.skipped);
    let own = 1u32 << (CUBE_POS_X % comptime![plan.cluster_cubes() as u32]);
    let cubes = select(is_scales, own, of_codes.cubes);
    let offset = (select(is_weights, tokens, 0) + skipped) as u32 * array.item_bytes;
    let policy = select(is_weights, tiling.weights_policy(), eviction_policy(false));

    let mut cursor = Cursor::start();
    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        let origin = own_origin(tiling, tile, plan);
        let row = tiling.weight_row(origin.output, 0usize, outputs);
        let first = select(is_weights, row, origin.token);
        let own_row = tiling.weight_row(origin.output, skipped, outputs);
        // Items past the edge are not fetched. What the stage holds there reaches no stored sum. A gated tile
        // has none.
        let start = min(select(is_weights, own_row, first + skipped), array.len);
        let expected = min(array.len - min(first, array.len), run) as u32 * array.item_bytes;
        let bytes = min(array.len - start, share) as u32 * array.item_bytes;
        let mut source = array.address + start as u64 * array.item_bytes as u64;
        for _ in 0..tiling.blocks {
            let target = select(is_scales, ring.scales(&cursor), ring.codes(&cursor)) + offset;
            ring.pipeline.wait_empty(&cursor);
            // The stage's previous scales were read by ordinary loads, so they need a proxy fence.
            // Codes need none, as `wgmma` reads them through the async proxy, like the copies. Nor
            // does a load after a copy, whose completion acts as one.
            if is_scales {
                barrier::fence_async_proxy();
            }
            #[unroll]
            for part in 0..copies {
                if comptime![part == 0].runtime() || is_weights {
                    copy::bulk(
                        target + part as u32 * bytes,
                        source + (part * tiling.half) as u64 * BLOCK as u64,
                        bytes,
                        ring.pipeline.full_barrier(&cursor),
                        expected,
                        cubes,
                        policy,
                        comptime![plan.cluster_cubes() > 1],
                    );
                }
            }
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
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let depth = comptime![plan.depth()];
    for _ in 0..blocks / depth {
        add_blocks(sums, ring, cursor, plane, depth, plan);
    }
    if comptime![depth > 1] {
        for _ in 0..blocks % depth {
            add_blocks(sums, ring, cursor, plane, 1usize, plan);
        }
    }
}

#[cube]
fn add_blocks(
    sums: &mut Accumulators,
    ring: &Ring,
    cursor: &mut Cursor,
    plane: u32,
    #[comptime] count: usize,
    #[comptime] plan: Hopper,
) {
    let mut stages = Sequence::<Cursor>::new();
    #[unroll]
    for _ in 0..count {
        ring.pipeline.wait_full(&*cursor);
        stages.push(cursor.with_stage(cursor.stage));
        ring.pipeline.advance(cursor);
    }
    if comptime![plan.gathers] {
        barrier::fence_async_proxy();
    }
    let passes = comptime![plan.outputs / plan.pass_outputs()];
    #[unroll]
    for pass in 0..passes {
        // Before the instructions, or the assembler may hold the last of them back for these loads.
        let mut scales = Sequence::<Scales>::new();
        #[unroll]
        for block in 0..count {
            scales.push(Scales::read(ring.scales(stages.index(block)), plane, pass, plan));
        }
        let mut products = Sequence::<Accumulators>::new();
        wgmma::fence();
        #[unroll]
        for block in 0..count {
            products.push(start_products(ring, stages.index(block), plane, pass, plan));
        }
        wgmma::commit();
        #[unroll]
        for block in 0..count {
            products.index_mut(block).wait(0usize);
            if comptime![pass + 1 == passes] {
                ring.pipeline.release(stages.index(block));
            }
        }
        #[unroll]
        for block in 0..count {
            scales.index(block).add(sums, products.index(block), pass, plan);
        }
        if comptime![pass + 1 < passes] {
            // Or both passes' products would need registers at once.
            sums.pin();
        }
    }
}

#[cube]
fn start_products(
    ring: &Ring,
    cursor: &Cursor,
    plane: u32,
    #[comptime] pass: usize,
    #[comptime] plan: Hopper,
) -> Accumulators {
    let (width, fp8) = (comptime![plan.pass_outputs()], comptime![Operands::Fp8]);
    let (mut products, (tokens, weights)) =
        (Accumulators::zeros(width), ring.matrix_offsets(cursor, plane));
    #[unroll]
    for step in 0..STEPS as u32 {
        let left = wgmma::descriptor(tokens + step * STEP_OFFSET);
        let skipped = comptime![(pass * width * BLOCK / 16) as u32];
        let right = wgmma::descriptor(weights + skipped + step * STEP_OFFSET);
        if comptime![step == 0] {
            products.multiply(left, right, fp8);
        } else {
            products.multiply_add::<u64>(left, right, fp8);
        }
    }
    products
}

/// Of a lane's two tokens in a block, and of the outputs of a pass.
#[derive(CubeType)]
struct Scales {
    tokens: Array<f32>,
    weights: Array<f32>,
}

#[cube]
impl Scales {
    fn read(stage: u32, plane: u32, #[comptime] pass: usize, #[comptime] plan: Hopper) -> Scales {
        let count = comptime![plan.pass_outputs() / plan.scale_columns()];
        let (mut tokens, mut weights) = (Array::<f32>::new(2usize), Array::<f32>::new(count));
        #[unroll]
        for number in 0..count {
            let index = comptime![(plan.tokens + pass * count + number) as u32];
            weights[number] = load_shared(stage + index * 4);
        }
        let token = plane * PLANE_TOKENS as u32 + UNIT_POS % 32 / 4;
        #[unroll]
        for row in 0..2usize {
            tokens[row] = load_shared(stage + (token + row as u32 * 8) * 4);
        }
        Scales { tokens, weights }
    }

    fn add(
        &self,
        sums: &mut Accumulators,
        products: &Accumulators,
        #[comptime] pass: usize,
        #[comptime] plan: Hopper,
    ) {
        let (count, each) = (comptime![products.count], comptime![plan.scale_columns() / 2]);
        #[unroll]
        for index in 0..count {
            let (own, scale) = (
                comptime![pass * count + index],
                self.weights[index / each] * self.tokens[index / 2 % 2],
            );
            sums.values[own] = fma(products.values[index], scale, sums.values[own]);
        }
    }
}
