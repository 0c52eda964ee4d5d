use super::{halves, ring::*, scaled, schedule::*, shape::*, split::*, store::*};
use crate::{
    common::{
        dependent_launch::await_earlier_kernels,
        hopper::{barrier::set_registers, copy::await_stores, pipeline::Cursor},
    },
    gemm::{epilogue::Epilogue, operand::Operand, tiling::*},
};
use cubecl::prelude::*;

/// `maps` has room for each cube's tensor maps.
#[cube(
    launch_unchecked,
    create_dummy_kernel,
    address_type = "dynamic",
    cluster_dim = CubeDim::new_1d(plan.launched_cubes() as u32)
)]
pub fn hopper_gemm<O: Float>(
    activations: &Operand,
    weights: &Operand,
    epilogue: &mut Epilogue<O>,
    tiling: &Tiling,
    maps: &[u32],
    #[comptime] plan: Hopper,
    #[define(O)] _dtype: ElemType,
) {
    let first = own_origin(tiling, first_tile(plan), plan);
    if first.token == 0 && split_rank(plan) == 0 {
        weights.prefetch(first.output, comptime![plan.outputs], tiling);
    }
    // The broadcast tells the assembler that this is uniform over a plane, as `wgmma`'s descriptors
    // must be.
    let plane = plane_broadcast(UNIT_POS / 32, 0u32);
    let (ring, registers) = (Ring::open(plan), comptime![plan.registers()]);
    if comptime![plan.feed == Feed::Boxes] {
        halves::draft_maps(activations, weights, &ring, plane, plan);
    }
    await_earlier_kernels();
    if plane < PRODUCER_PLANES as u32 {
        if comptime![registers.is_some()] {
            set_registers("dec", comptime![registers.unwrap()[0]]);
        }
        match comptime![plan.feed] {
            Feed::Blocks => scaled::produce(activations, weights, &ring, tiling, plane, plan),
            Feed::Chunks => halves::copy_chunks(activations, weights, &ring, tiling, plane, plan),
            Feed::Boxes => halves::copy_boxes(maps, &ring, tiling, plane, plan),
        }
        if comptime![plan.splits] {
            await_reduction();
        }
        ring.close();
    } else {
        if comptime![registers.is_some()] {
            set_registers("inc", comptime![registers.unwrap()[1]]);
        }
        let (plane, mut cursor) = (plane - PRODUCER_PLANES as u32, Cursor::start());
        for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
            let origin = own_origin(tiling, tile, plan);
            let mut sums = biases::<O>(&*epilogue, origin.output, split_rank(plan) == 0, plan);
            if comptime![plan.feed == Feed::Blocks] {
                scaled::sum_tile(&mut sums, &ring, &mut cursor, tiling.blocks, origin, plane, plan);
            } else {
                let format = comptime![weights.format];
                halves::sum_tile(&mut sums, &ring, &mut cursor, tiling.blocks, plane, format, plan);
            }
            if comptime![plan.splits] {
                reduce(&mut sums, &ring, plane, plan);
            }
            if keeps_sums(plane, plan) {
                store_tile::<O>(epilogue, &sums, &ring, origin, plane, plan);
            }
        }
        if comptime![plan.staged > 0] {
            await_stores(true);
        }
        ring.close();
    }
}
