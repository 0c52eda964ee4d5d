use super::{producer::*, ring::*, shape::*};
use crate::{
    common::{
        assembly::load_shared,
        blocks::{CHUNKS, SCALE_ROWS},
        hopper::{barrier::set_registers, wgmma},
    },
    gemm::{epilogue::*, operand::Operand, tiling::*},
};
use cubecl::prelude::*;

/// A unit's accumulators for the outputs that share a scale. Of each 8 outputs, it has 2 for a
/// token, then the same 2 for the token 8 further on.
const SUMS_PER_SCALE: usize = 16;

#[cube(
    launch_unchecked,
    create_dummy_kernel,
    address_type = "dynamic",
    cluster_dim = CubeDim::new_1d(plan.cluster_cubes() as u32)
)]
pub fn hopper_gemm<O: Float>(
    activations: &Operand,
    weights: &Operand,
    epilogue: &mut Epilogue<O>,
    tiling: &Tiling,
    #[comptime] plan: Hopper,
    #[define(O)] _dtype: ElemType,
) {
    // The broadcast tells the assembler that this is uniform over a plane, as `wgmma`'s descriptors
    // must be.
    let plane = plane_broadcast(UNIT_POS / 32, 0u32);
    let (ring, registers) = (Ring::open(plan), comptime![plan.registers()]);
    if plane < PRODUCER_PLANES as u32 {
        if comptime![registers.is_some()] {
            set_registers("dec", comptime![registers.unwrap()[0]]);
        }
        produce(activations, weights, &ring, tiling, plane, plan);
        ring.close();
    } else {
        if comptime![registers.is_some()] {
            set_registers("inc", comptime![registers.unwrap()[1]]);
        }
        consume::<O>(&ring, epilogue, tiling, plane - PRODUCER_PLANES as u32, plan);
        ring.close();
    }
}

/// The consumers' main loop. `plane` counts from the first consumer.
#[cube]
fn consume<O: Float>(
    ring: &Ring,
    epilogue: &mut Epilogue<O>,
    tiling: &Tiling,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let scale_groups = comptime![plan.scale_groups()];
    let group_token = plane / 4 * GROUP_TOKENS as u32;
    let own_token = plane * 16 + UNIT_POS % 32 / 4;

    let mut cursor = Cursor::start();
    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        let origin = own_origin(tiling, tile, plan);
        // Each lane loads one vector, which arrives while the tile is summed.
        let bias = epilogue.bias(origin.output + UNIT_POS as usize % 32 * VECTOR_SIZE);
        let first_scale =
            (origin.output / SCALE_ROWS % WINDOW_SCALES + comptime![plan.tokens()]) as u32;
        let mut sums = Array::<f32>::new(comptime![scale_groups * SUMS_PER_SCALE]);
        #[unroll]
        for index in 0..comptime![scale_groups * SUMS_PER_SCALE] {
            sums[index] = 0.0;
        }

        for _ in 0..tiling.blocks {
            let (codes, scales) = (ring.matrix_offset(&cursor), ring.scales(&cursor));
            ring.wait_full(&cursor);
            let products = wgmma::start_product(
                codes + group_token * CHUNKS as u32,
                codes + comptime![(plan.tokens() * CHUNKS) as u32],
                comptime![plan.outputs],
            );
            let mut weight_scales = Array::<f32>::new(scale_groups);
            #[unroll]
            for group in 0..scale_groups {
                weight_scales[group] = load_shared(scales + (first_scale + group as u32) * 4);
            }
            let mut token_scales = Sequence::<f32>::new();
            #[unroll]
            for row in 0..2usize {
                token_scales.push(load_shared(scales + (own_token + row as u32 * 8) * 4));
            }
            let token_scales = wgmma::finish(token_scales);
            ring.release(&cursor);
            ring.advance(&mut cursor);
            #[unroll]
            for index in 0..comptime![scale_groups * SUMS_PER_SCALE] {
                let scale = weight_scales[index / SUMS_PER_SCALE]
                    * *token_scales.index(comptime![index / 2 % 2]);
                sums[index] = fma(*products.index(index), scale, sums[index]);
            }
        }
        let first = Origin { token: origin.token + own_token as usize, output: origin.output };
        store_tile::<O>(epilogue, &sums, bias, first, plan);
    }
}

/// Neighbouring lanes exchange pairs of sums, so that of each 16 outputs each has four adjacent
/// ones, and a store fills whole sectors of memory.
#[cube]
fn store_tile<O: Float>(
    epilogue: &mut Epilogue<O>,
    sums: &Array<f32>,
    lane_bias: Float4,
    origin: Origin,
    #[comptime] plan: Hopper,
) {
    let is_odd = UNIT_POS % 2 == 1;
    let own_vector = (UNIT_POS % 2 * 2 + UNIT_POS / 2 % 2) as usize;
    #[unroll]
    for run in 0..comptime![plan.outputs / 16] {
        let vector = run * 4 + own_vector;
        let bias = plane_shuffle(lane_bias, vector as u32);
        #[unroll]
        for row in 0..2usize {
            let first = comptime![run * 8 + row * 2];
            let mut totals = Float4::empty();
            #[unroll]
            for index in 0..2usize {
                let (left, right) = (sums[first + index], sums[first + 4 + index]);
                let exchanged = plane_shuffle_xor(select(is_odd, left, right), 1u32);
                totals.insert(index, select(is_odd, exchanged, left));
                totals.insert(index + 2, select(is_odd, right, exchanged));
            }
            epilogue.store(
                origin.token + row * 8,
                origin.output + vector * VECTOR_SIZE,
                totals,
                bias,
            );
        }
    }
}
