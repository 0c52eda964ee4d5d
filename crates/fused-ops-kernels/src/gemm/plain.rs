//! The GEMM for a device with no tensor cores, and for a few tokens on any.

use super::{epilogue::*, operand::Operand, tile::Tile, tiling::Tiling};
use crate::common::{blocks::CHUNKS, dependent_launch::await_earlier_kernels, grid::grid_row};
use cubecl::prelude::*;

/// Split-K within a cube: a unit sums one chunk in every `k_splits`, for one vector of outputs and
/// all the tile's tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Plain {
    pub tokens: usize,
    pub vectors: usize,
    pub k_splits: usize,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn plain_gemm<O: Float>(
    activations: &Operand,
    weights: &Operand,
    epilogue: &mut Epilogue<O>,
    tiling: &Tiling,
    #[comptime] plan: Plain,
    #[define(O)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (tokens, k_splits) = (comptime![plan.tokens], comptime![plan.k_splits]);
    let (origin, unit) = (tiling.origin(grid_row()), UNIT_POS as usize);
    let (k_split, output) = (unit % k_splits, origin.output + unit / k_splits * VECTOR_SIZE);
    let per_word = comptime![weights.format.per_word()];
    let tile = Tile::open(tiling, origin);
    let bias = epilogue.bias(output);

    let mut sums = Array::<Float4>::new(tokens);
    #[unroll]
    for token in 0..tokens {
        sums[token] = Float4::new(0.0f32);
    }
    for step in range_stepped(k_split, tiling.blocks * CHUNKS, k_splits.runtime()) {
        let (block, chunk) = (step / CHUNKS, step % CHUNKS);
        // For each of the chunk's columns, the weights of the unit's outputs.
        let mut columns = Array::<f32>::new(comptime![4 * per_word * VECTOR_SIZE]);
        #[unroll]
        for row in 0..VECTOR_SIZE {
            let words = weights.chunk(block, tile.weight_row(output + row), chunk);
            #[unroll]
            for word in 0..4usize {
                let values = weights.values(words.extract(word));
                #[unroll]
                for place in 0..per_word {
                    columns[(word * per_word + place) * VECTOR_SIZE + row] = values.extract(place);
                }
            }
        }
        let weight_scales = tile.weight_scales(weights, block, output);
        #[unroll]
        for token in 0..tokens {
            let row = tile.activation_row(origin.token + token);
            let words = activations.chunk(block, row, chunk);
            let mut products = Float4::new(0.0f32);
            #[unroll]
            for word in 0..4usize {
                let values = activations.values(words.extract(word));
                #[unroll]
                for place in 0..per_word {
                    let mut column = Float4::empty();
                    #[unroll]
                    for row in 0..VECTOR_SIZE {
                        column.insert(row, columns[(word * per_word + place) * VECTOR_SIZE + row]);
                    }
                    products += column * Float4::new(values.extract(place));
                }
            }
            sums[token] +=
                products * (weight_scales * Float4::new(activations.token_scale(block, row)));
        }
    }

    let mut partials = Shared::<[Float4]>::new_slice(comptime![tokens * plan.vectors * k_splits]);
    #[unroll]
    for token in 0..tokens {
        partials[unit * tokens + token] = sums[token];
    }
    sync_cube();
    for token in range_stepped(k_split, tokens.runtime(), k_splits.runtime()) {
        let mut total = Float4::new(0.0f32);
        for other in 0..k_splits {
            total += partials[(unit - k_split + other) * tokens + token];
        }
        epilogue.store(tile.output_row(origin.token + token), output, total + bias);
    }
}
