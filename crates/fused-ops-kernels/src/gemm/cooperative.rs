//! The GEMM on WMMA's opaque 16×16×16 fragments, which every vendor's tensor cores take.
//!
//! No unit knows which sums of a fragment it holds, so each block's products pass through shared
//! memory to be scaled.

use super::{epilogue::*, operand::Operand, tile::Tile, tiling::Tiling};
use crate::common::{
    blocks::{BLOCK, CHUNKS},
    dependent_launch::await_earlier_kernels,
    grid::grid_row,
    widen::*,
};
use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};
use half::f16;

pub const SIDE: usize = 16;
/// The values in a staged row, with padding that avoids bank conflicts.
const PITCH: usize = BLOCK + 8;

/// Four staged values. FP8 is staged as f16.
type Quad<H> = Vector<H, Const<4>>;

/// Each plane takes [`SIDE`] outputs, and all the tile's tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cooperative {
    pub tokens: usize,
    pub planes: usize,
    pub lanes: usize,
}

impl Cooperative {
    pub fn shared_bytes(self) -> usize {
        let outputs = self.planes * SIDE;
        (self.tokens + outputs) * PITCH * size_of::<f16>()
            + self.tokens * outputs * size_of::<f32>()
    }
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn cooperative_gemm<O: Float, H: Float>(
    activations: &Operand,
    weights: &Operand,
    epilogue: &mut Epilogue<O>,
    tiling: &Tiling,
    #[comptime] plan: Cooperative,
    #[define(O, H)] _dtypes: [ElemType; 2],
) {
    await_earlier_kernels();
    let (tokens, outputs) = (comptime![plan.tokens], comptime![plan.planes * SIDE]);
    let (units, vectors) = (comptime![plan.planes * plan.lanes], comptime![outputs / VECTOR_SIZE]);
    let vectors_per_unit = comptime![tokens * vectors / units];
    let (origin, unit) = (tiling.origin(grid_row()), UNIT_POS as usize);
    let (plane, output) =
        (unit / comptime![plan.lanes], origin.output + unit % vectors * VECTOR_SIZE);
    let steps = comptime![BLOCK / weights.format.size() / SIDE];
    let tile = Tile::open(tiling, origin);
    let bias = epilogue.bias(output);

    let mut staged_tokens = staging::<H>(tokens);
    let mut staged_weights = staging::<H>(outputs);
    let mut products = Shared::<[Float4]>::new_aligned_slice(comptime![tokens * vectors], 32usize);
    let mut sums = Array::<Float4>::new(vectors_per_unit);
    #[unroll]
    for step in 0..vectors_per_unit {
        sums[step] = Float4::new(0.0f32);
    }
    for block in 0..tiling.blocks {
        stage::<H>(&mut staged_tokens, activations, &tile, block, false, tokens, units);
        stage::<H>(&mut staged_weights, weights, &tile, block, true, outputs, units);
        sync_cube();
        multiply::<H>(&staged_tokens, &staged_weights, &mut products, plane, steps, plan);
        sync_cube();
        let weight_scales = tile.weight_scales(weights, block, output);
        #[unroll]
        for step in 0..vectors_per_unit {
            let item = unit + step * units;
            let row = tile.activation_row(origin.token + item / vectors);
            let scales = weight_scales * Float4::new(activations.token_scale(block, row));
            sums[step] += products[item] * scales;
        }
    }
    #[unroll]
    for step in 0..vectors_per_unit {
        let token = tile.output_row(origin.token + (unit + step * units) / vectors);
        epilogue.store(token, output, sums[step] + bias);
    }
}

#[cube]
fn staging<H: Float>(#[comptime] rows: usize) -> Shared<[Quad<H>]> {
    Shared::<[Quad<H>]>::new_aligned_slice(comptime![rows * PITCH / 4], 32usize)
}

#[cube]
fn stage<H: Float>(
    staged: &mut Shared<[Quad<H>]>,
    operand: &Operand,
    tile: &Tile,
    block: usize,
    #[comptime] is_weights: bool,
    #[comptime] rows: usize,
    #[comptime] units: usize,
) {
    #[unroll]
    for step in 0..comptime![(rows * CHUNKS).div_ceil(units)] {
        let item = UNIT_POS as usize + step * units;
        let (row, chunk) = (item / CHUNKS, item % CHUNKS);
        if row < rows {
            let source = if is_weights {
                tile.weight_row(tile.output + row)
            } else {
                tile.activation_row(tile.token + row)
            };
            let words = operand.chunk(block, source, chunk);
            #[unroll]
            for quad in 0..comptime![operand.format.per_word()] {
                let values = if comptime![operand.format.is_scaled()] {
                    Quad::<H>::cast_from(halves(words.extract(quad)))
                } else {
                    let mut pairs = Pairs::empty();
                    pairs.insert(0usize, words.extract(comptime![2 * quad]));
                    pairs.insert(1usize, words.extract(comptime![2 * quad + 1]));
                    Quad::<H>::reinterpret(pairs)
                };
                staged[row * (PITCH / 4) + quad * CHUNKS + chunk] = values;
            }
        }
    }
}

/// Writes the plane's columns of the `[tokens, outputs]` products of one block.
#[cube]
fn multiply<H: Float>(
    tokens: &Shared<[Quad<H>]>,
    weights: &Shared<[Quad<H>]>,
    products: &mut Shared<[Float4]>,
    plane: usize,
    #[comptime] steps: usize,
    #[comptime] plan: Cooperative,
) {
    let (fragments, outputs) = (comptime![plan.tokens / SIDE], comptime![plan.planes * SIDE]);
    let mut totals = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..fragments {
        let (ident, layout) = comptime![(MatrixIdent::Accumulator, MatrixLayout::Undefined)];
        totals.push(Matrix::<f32>::from_value(ident, SIDE, SIDE, SIDE, layout, 0.0f32));
    }
    #[unroll]
    for step in 0..steps {
        let right = fragment::<H>(weights, plane, step, MatrixIdent::B, MatrixLayout::ColMajor);
        #[unroll]
        for index in 0..fragments {
            let left = fragment::<H>(tokens, index, step, MatrixIdent::A, MatrixLayout::RowMajor);
            cmma::execute(&left, &right, totals.index(index), totals.index(index));
        }
    }
    #[unroll]
    for index in 0..fragments {
        let start = (index * SIDE * outputs + plane * SIDE) / VECTOR_SIZE;
        let stride = comptime![outputs as u32].runtime();
        cmma::store(&mut products[start..], totals.index(index), stride, MatrixLayout::RowMajor);
    }
}

#[cube]
fn fragment<H: Float>(
    staged: &Shared<[Quad<H>]>,
    index: usize,
    step: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] layout: MatrixLayout,
) -> Matrix<H> {
    // SAFETY: the next line loads it.
    let mut fragment = unsafe { Matrix::<H>::uninitialized(ident, SIDE, SIDE, SIDE, layout) };
    cmma::load(&mut fragment, &staged[(index * PITCH + step) * (SIDE / 4)..], PITCH as u32);
    fragment
}
