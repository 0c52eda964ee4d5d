use super::{
    consumer::*, gathered, halves, ring::*, scaled, schedule::*, shape::*, split::*, transposed,
};
use crate::{
    common::{
        assembly::opaque,
        dependent_launch::await_earlier_kernels,
        hopper::{barrier::set_registers, copy::await_stores},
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
    if split_rank(plan) == 0 {
        let first = own_origin(tiling, opaque(first_tile(plan) as u32) as usize, plan);
        weights.prefetch(first, comptime![plan.outputs], tiling);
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
        #[comptime]
        match &tiling.grouping {
            ComptimeOption::Some(grouping) => {
                gathered::produce(activations, weights, maps, &ring, tiling, grouping, plane, plan)
            }
            ComptimeOption::None => match comptime![plan.feed] {
                Feed::Blocks => scaled::produce(activations, weights, &ring, tiling, plane, plan),
                Feed::Chunks => {
                    halves::copy_chunks(activations, weights, &ring, tiling, plane, plan)
                }
                Feed::Boxes => halves::copy_boxes(maps, &ring, tiling, plane, plan),
            },
        }
        if comptime![plan.splits] {
            await_reduction();
        }
        ring.close();
    } else {
        if comptime![registers.is_some()] {
            set_registers("inc", comptime![registers.unwrap()[1]]);
        }
        let (plane, format) = (plane - PRODUCER_PLANES as u32, comptime![weights.format]);
        #[comptime]
        match &tiling.grouping {
            ComptimeOption::Some(grouping) => {
                consume_gathered::<O>(epilogue, &ring, tiling, grouping, plane, format, plan)
            }
            ComptimeOption::None => {
                if comptime![plan.is_transposed()] {
                    transposed::consume::<O>(epilogue, &ring, tiling, plane, format, plan)
                } else {
                    consume::<O>(epilogue, &ring, tiling, plane, format, plan)
                }
            }
        }
        if comptime![plan.staged > 0] {
            await_stores(true);
        }
        ring.close();
    }
}
