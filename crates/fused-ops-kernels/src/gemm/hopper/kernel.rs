use super::{feed::*, ptx, ring::*, shape::*};
use crate::{
    blocks::{CHUNKS, SLAB},
    gemm::{epilogue::*, operand::Operand, tiling::*},
};
use cubecl::prelude::*;

/// The sums that a unit has of one slab in one pass. Of each 8 outputs, it has 2 for a token, then
/// the same 2 for the token 8 further on.
const SLAB_SUMS: usize = 16;

#[cube(
    launch_unchecked,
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
    let (passes, slabs) = (comptime![plan.passes], comptime![plan.slabs()]);
    let size!(N) = comptime![(slabs * SLAB_SUMS).next_power_of_two()];
    // The broadcast tells the assembler that a plane agrees, as `wgmma`'s descriptors must.
    let plane = plane_broadcast(UNIT_POS / 32, 0u32);
    let group_token = plane / 4 * comptime![(passes * PASS_TOKENS) as u32];
    let own_token = group_token + plane % 4 * 16 + UNIT_POS % 32 / 4;
    let feeds = plane < FEEDS as u32;

    let ring = Ring::open(plan);
    let feed = Feed::new(activations, weights, &ring, plane, plan);
    let mut cursor = Cursor::start();
    let mut flow = feed.start();
    if feeds {
        for _ in 0..comptime![plan.lead()].runtime() {
            feed.issue(&mut flow, &ring, tiling);
        }
    }

    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        let corner = own_corner(tiling, tile, plan);
        let biases = load_biases::<O>(&*epilogue, corner.output, plan);
        let first_scale = (corner.output / SLAB % 4 + comptime![plan.tokens()]) as u32;
        let mut sums = Array::<f32>::new(comptime![passes * slabs * SLAB_SUMS]);
        #[unroll]
        for index in 0..comptime![passes * slabs * SLAB_SUMS] {
            sums[index] = 0.0;
        }

        for _ in 0..tiling.blocks {
            let stage = ring.matrix_offset(&cursor);
            ring.wait_filled(&cursor);
            let mut slab_scales = Array::<f32>::new(slabs);
            #[unroll]
            for pass in 0..passes {
                let offset = comptime![(pass * PASS_TOKENS) as u32];
                let products = ptx::start_product::<N>(
                    stage + (group_token + offset) * CHUNKS as u32,
                    stage + comptime![(plan.tokens() * CHUNKS) as u32],
                    comptime![plan.outputs],
                );
                if comptime![pass == 0] {
                    #[unroll]
                    for slab in 0..slabs {
                        let scale = first_scale + comptime![slab as u32];
                        slab_scales[slab] = ptx::load_shared(ring.scales(&cursor) + scale * 4);
                    }
                }
                let mut token_scales = Vector::<f32, Const<2>>::empty();
                #[unroll]
                for half in 0..2usize {
                    let token = own_token + offset + comptime![half as u32 * 8];
                    token_scales.insert(half, ptx::load_shared(ring.scales(&cursor) + token * 4));
                }
                if comptime![pass + 1 == passes] {
                    if feeds {
                        feed.issue(&mut flow, &ring, tiling);
                    }
                }
                let token_scales = ptx::finish(token_scales);
                if comptime![pass + 1 == passes] {
                    ring.release(&cursor);
                }
                #[unroll]
                for index in 0..comptime![slabs * SLAB_SUMS] {
                    let scale =
                        slab_scales[index / SLAB_SUMS] * token_scales.extract(index / 2 % 2);
                    let sum = comptime![pass * slabs * SLAB_SUMS + index];
                    sums[sum] = fma(products.extract(index), scale, sums[sum]);
                }
            }
            ring.advance(&mut cursor);
        }
        let token = corner.token + own_token as usize;
        store_tile::<O>(epilogue, &sums, &biases, token, corner.output, plan);
    }
    ring.close();
}

/// The tile's bias, a quad to a lane. It arrives while the tile is summed.
#[cube]
fn load_biases<O: Float>(
    epilogue: &Epilogue<O>,
    output: usize,
    #[comptime] plan: Hopper,
) -> Array<Quad> {
    let rounds = comptime![plan.outputs.div_ceil(32 * QUAD)];
    let mut biases = Array::<Quad>::new(rounds);
    #[unroll]
    for round in 0..rounds {
        biases[round] = epilogue.bias(output + (round * 32 + UNIT_POS as usize % 32) * QUAD);
    }
    biases
}

/// Neighbouring lanes trade pairs of sums, so that of each 16 outputs each has one quad, and a store
/// fills whole sectors of memory.
#[cube]
fn store_tile<O: Float>(
    epilogue: &mut Epilogue<O>,
    sums: &Array<f32>,
    biases: &Array<Quad>,
    token: usize,
    output: usize,
    #[comptime] plan: Hopper,
) {
    let is_odd = UNIT_POS % 2 == 1;
    let own_quad = (UNIT_POS % 2 * 2 + UNIT_POS / 2 % 2) as usize;
    #[unroll]
    for run in 0..comptime![plan.outputs / 16] {
        let quad = run * 4 + own_quad;
        let bias = plane_shuffle(biases[run / 8], quad as u32 % 32);
        #[unroll]
        for row in 0..comptime![2 * plan.passes] {
            let first = comptime![row / 2 * plan.slabs() * SLAB_SUMS + run * 8 + row % 2 * 2];
            let mut totals = Quad::empty();
            #[unroll]
            for index in 0..2usize {
                let (left, right) = (sums[first + index], sums[first + 4 + index]);
                let traded = plane_shuffle_xor(select(is_odd, left, right), 1u32);
                totals.insert(index, select(is_odd, traded, left));
                totals.insert(index + 2, select(is_odd, right, traded));
            }
            let token = token + comptime![row / 2 * PASS_TOKENS + row % 2 * 8];
            epilogue.store(token, output + quad * QUAD, totals, bias);
        }
    }
}
