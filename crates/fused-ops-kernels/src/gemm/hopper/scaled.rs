//! The producer and the consumer for FP8. Each producer plane fetches one of a stage's four parts:
//! the tokens' codes, the weights' codes, the tokens' scales or the weights' scales.

use super::{ring::*, schedule::*, shape::*};
use crate::{
    common::{
        assembly::{global_address, load_shared},
        blocks::{BLOCK, CHUNK, SCALE_ROWS},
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
    if plane == 3 {
        copy_weight_scales(weights, ring, tiling, plan);
    } else if plane == 2 {
        copy_token_scales(activations, ring, tiling, plan);
    } else if plane == 1 {
        copy_codes(weights, ring, tiling, true, plan);
    } else {
        copy_codes(activations, ring, tiling, false, plan);
    }
    copy::await_chunks();
}

#[cube]
fn copy_weight_scales(weights: &Operand, ring: &Ring, tiling: &Tiling, #[comptime] plan: Hopper) {
    let (mut cursor, number) = (Cursor::start(), UNIT_POS as usize % 32);
    if number < comptime![plan.weight_scales()] {
        for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
            let origin = own_origin(tiling, tile, plan);
            let index = scale_index(weights, tiling, 0usize, origin.output, number, plan);
            for block in 0..tiling.blocks {
                ring.pipeline.wait_empty(&cursor);
                let target = ring.scales(&cursor) + (comptime![plan.tokens] + number) as u32 * 4;
                copy_scale(target, weights, block, index);
                copy::arrive_after_chunks(ring.pipeline.full_barrier(&cursor));
                ring.pipeline.advance(&mut cursor);
            }
        }
    }
}

/// A bulk copy of so few bytes would hold up those of the codes.
#[cube]
fn copy_token_scales(
    activations: &Operand,
    ring: &Ring,
    tiling: &Tiling,
    #[comptime] plan: Hopper,
) {
    let (mut cursor, lane) = (Cursor::start(), UNIT_POS as usize % 32);
    if lane < comptime![plan.scale_lanes()] {
        for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
            let origin = own_origin(tiling, tile, plan);
            let held = held_tokens(activations.pitch, origin, plan);
            for block in 0..tiling.blocks {
                let first = block * activations.pitch + origin.token;
                let source = global_address(&activations.scales) + first as u64 * 4;
                ring.pipeline.wait_empty(&cursor);
                #[unroll]
                for step in 0..comptime![plan.tokens.div_ceil(4 * plan.scale_lanes())] {
                    let offset = (step * 32 + lane) * CHUNK;
                    if offset < held * 4 {
                        let target = ring.scales(&cursor) + offset as u32;
                        copy::chunk(target, source + offset as u64, CHUNK as u32);
                    }
                }
                copy::arrive_after_chunks(ring.pipeline.full_barrier(&cursor));
                ring.pipeline.advance(&mut cursor);
            }
        }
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

/// A tile takes a run of each block's rows, in bulk.
#[cube]
fn copy_codes(
    operand: &Operand,
    ring: &Ring,
    tiling: &Tiling,
    #[comptime] is_weights: bool,
    #[comptime] plan: Hopper,
) {
    let (tokens, outputs) = (comptime![plan.tokens], comptime![plan.outputs]);
    let copies = comptime![if is_weights { plan.weight_copies() } else { 1 }];
    let (share, rows) = (Share::of(is_weights.runtime(), plan), operand.rows);
    let run = comptime![if is_weights { outputs / copies } else { tokens }];
    let offset = ((comptime![if is_weights { tokens } else { 0 }] + share.skipped) * BLOCK) as u32;
    let is_read_once = comptime![tiling.reads_weights_once];

    let mut cursor = Cursor::start();
    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        let origin = own_origin(tiling, tile, plan);
        let mut first = origin.token;
        let mut own_first = origin.token + share.skipped;
        if is_weights {
            first = tiling.weight_row(origin.output, 0usize, outputs);
            own_first = tiling.weight_row(origin.output, share.skipped, outputs);
        }
        // Rows past the edge are not fetched. What the stage holds there reaches no stored sum. A gated tile
        // has none.
        let start = min(own_first, rows);
        let expected = (min(rows - min(first, rows), run.runtime()) * BLOCK) as u32;
        let bytes = (min(rows - start, share.rows / copies) * BLOCK) as u32;
        for block in 0..tiling.blocks {
            let source =
                global_address(&operand.codes) + (block * rows + start) as u64 * BLOCK as u64;
            ring.pipeline.wait_empty(&cursor);
            #[unroll]
            for part in 0..copies {
                copy::bulk(
                    ring.codes(&cursor) + offset + part as u32 * bytes,
                    source + (part * tiling.half) as u64 * BLOCK as u64,
                    bytes,
                    ring.pipeline.full_barrier(&cursor),
                    expected,
                    share.cubes,
                    comptime![is_weights && is_read_once],
                    comptime![plan.cluster_cubes() > 1],
                );
            }
            ring.pipeline.advance(&mut cursor);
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
