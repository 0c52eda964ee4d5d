use crate::{
    common::{cast::narrow, dependent_launch::await_earlier_kernels, grid::*, weight::*},
    sampling::selection::{batch::*, chunk::*, rank::*, scratch::INVALID},
};
use cubecl::prelude::*;

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn apply_mask<F: Float, N: Size>(
    batch: &Batch<F, N>,
    output: &mut [Vector<F, N>],
    output_stride: usize,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (index, chunk) = (grid_row(), row_unit());
    if index >= batch.rows || chunk >= batch.dense_chunks {
        terminate!();
    }
    let row = batch.row(index);
    let result = batch.result(&row);
    let lanes = N::value();
    let vectors = comptime![CHUNK / lanes];
    let first = first_token(chunk);
    let start = index * output_stride;

    if result.status == INVALID {
        // Copied without conversion, which could alter a NaN.
        for vector in 0..vectors {
            let token = first + token_offset(vector * lanes);
            if token < batch.vocab {
                output[start + token as usize / lanes] = batch.logits_at(&row, token);
            }
        }
        terminate!();
    }

    let mut masked = Array::<u32>::new(CHUNK);
    #[unroll]
    for position in 0..CHUNK {
        masked[position] = NEG_INFINITY_BITS;
    }
    // Most chunks keep nothing, and are not read again.
    if batch.chunk_max(&row, chunk) >= rank_key(result.pivot) {
        let tokens = batch.runs(&row, first, RUNS);
        #[unroll]
        for position in 0..CHUNK {
            let kept = rank_of(key_of(tokens.bits[position]), tokens.id(position)) >= result.pivot;
            masked[position] = select(kept, tokens.bits[position], NEG_INFINITY_BITS);
        }
    }
    #[unroll]
    for vector in 0..vectors {
        let mut values = Vector::<f32, N>::empty();
        #[unroll]
        for lane in 0..lanes {
            values.insert(lane, from_bits(masked[vector * lanes + lane]));
        }
        let token = first + token_offset(vector * lanes);
        if token < batch.vocab {
            output[start + token as usize / lanes] = narrow::<F, N>(values);
        }
    }
}
