//! The GEMM for a few tokens, which is bound by reading the weights. A cube has 32 outputs, and is
//! split-K: its planes take interleaved blocks, and add their partial sums in shared memory. So
//! even a narrow layer has enough loads in flight.

use super::{epilogue::*, operand::Operand, plane_tile::*, tile::Tile, tiling::Tiling};
use crate::common::{
    assembly::opaque, blocks::SCALE_ROWS, dependent_launch::await_earlier_kernels,
    extension::attribute::limit_registers, grid::grid_row, mma::Mma,
};
use cubecl::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Decode {
    pub groups: usize,
    /// A multiple of [`group_vectors`], so that all the vectors that a plane stores have one bias.
    pub planes: usize,
    pub mma: Mma,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn decode_gemm<O: Float>(
    activations: &Operand,
    weights: &Operand,
    epilogue: &mut Epilogue<O>,
    tiling: &Tiling,
    #[comptime] plan: Decode,
    #[define(O)] _dtype: ElemType,
) {
    let (mma, groups, planes) =
        (comptime![plan.mma], comptime![plan.groups], comptime![plan.planes]);
    let (lanes, slices) = (comptime![mma.lanes()], comptime![slices(mma)]);
    let size!(C) = comptime![mma.lane_rows()];
    let (origin, plane) = (tiling.origin(grid_row()), UNIT_POS as usize / lanes);
    if grid_row() < tiling.first_wave {
        weights.prefetch(origin, SCALE_ROWS, tiling);
    }
    if comptime![groups <= 2 && weights.format.is_scaled()] {
        limit_registers(128usize);
    }
    await_earlier_kernels();
    let tile = Tile::open(tiling, origin);
    // It loads during the main loop, unless that has no registers to spare.
    let (output, mut bias) = (origin.output + lane_output(plane, mma), Float4::new(0.0f32));
    if comptime![groups == 1] {
        bias = epilogue.bias(output);
    }

    let mut sums = Sums::zeros(&tile, groups, mma);
    let mut weight_tiles = Sequence::<Codes<f32>>::new();
    let mut tokens = Sequence::<Codes<Vector<f32, C>>>::new();
    #[unroll]
    for _ in 0..slices {
        weight_tiles.push(Codes::<f32>::new(comptime![weight_rows(mma)], mma));
    }
    #[unroll]
    for _ in 0..slices {
        tokens.push(Codes::<Vector<f32, C>>::new(groups, mma));
    }
    // Software pipelining: each iteration multiplies what the last one loaded. Otherwise the
    // assembler would delay some loads to save registers.
    for block in range_stepped(plane, tiling.blocks + planes, planes.runtime()) {
        if block >= planes {
            #[unroll]
            for slice in 0..slices {
                let weight_tile = weight_tiles.index(slice).fragments();
                sums.add::<C>(&weight_tile, &tokens.index(slice).fragments(), 0usize, groups);
            }
        }
        if block < tiling.blocks {
            let first = if comptime![groups > 1] {
                opaque(origin.output as u32) as usize
            } else {
                origin.output
            };
            #[unroll]
            for slice in 0..slices {
                load_weights(
                    weight_tiles.index_mut(slice),
                    weights,
                    &tile,
                    slices * block + slice,
                    first,
                );
            }
            #[unroll]
            for slice in 0..slices {
                let (codes, stride) = (tokens.index_mut(slice), comptime![mma.columns()]);
                load_groups::<C>(
                    codes,
                    activations,
                    &tile,
                    slices * block + slice,
                    origin.token,
                    stride,
                );
            }
        }
    }

    if comptime![groups > 1] {
        bias = epilogue.bias(output);
    }
    let vectors = comptime![groups * group_vectors(mma)];
    let mut partials = Shared::<[Float4]>::new_slice(comptime![vectors * planes * lanes]);
    #[unroll]
    for index in 0..vectors {
        partials[index * planes * lanes + UNIT_POS as usize] = sums.vectors[index];
    }
    sync_cube();
    for index in range_stepped(plane, vectors.runtime(), planes.runtime()) {
        let mut total = Float4::new(0.0f32);
        #[unroll]
        for other in 0..planes {
            total += partials[(index * planes + other) * lanes + UNIT_POS as usize % lanes];
        }
        let token = tile.output_row(origin.token + lane_token(index, mma));
        epilogue.store(token, output, total + bias);
    }
}
