//! Writes the final probability of every token.

use crate::{
    common::{dependent_launch::await_earlier_kernels, grid::*},
    sampling::selection::{batch::*, chunk::*, finish::flag, probability::probability, rank::*},
};
use cubecl::prelude::*;

/// Writes whole rows, with the adjusted tokens as not kept.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn write_dense<F: Float, N: Size>(
    batch: &Batch<F, N>,
    output: &mut [Vector<f32, N>],
    flags: &mut [u32],
    output_stride: usize,
    #[comptime] log: bool,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (index, chunk) = (grid_row(), row_unit());
    if index >= batch.rows || chunk >= batch.dense_chunks {
        terminate!();
    }
    let row = batch.row(index);
    let result = batch.result(&row);
    let tokens = batch.runs(&row, first_token(chunk), RUNS);
    let lanes = N::value();
    #[unroll]
    for vector in 0..comptime![CHUNK / lanes] {
        let mut probabilities = Vector::<f32, N>::empty();
        #[unroll]
        for lane in 0..lanes {
            let position = vector * lanes + lane;
            probabilities.insert(
                lane,
                probability(&row, &result, key_of(tokens.bits[position]), tokens.id(position), log),
            );
        }
        let token = tokens.id(vector * lanes);
        if token < batch.vocab {
            output[index * output_stride + token as usize / lanes] = probabilities;
        }
    }
    if chunk == 0 {
        flags[index] = flag(&row, &result);
    }
}

/// Then overwrites the adjusted tokens.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn write_adjusted<F: Float, N: Size>(
    batch: &Batch<F, N>,
    output: &mut [f32],
    output_stride: usize,
    #[comptime] log: bool,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let index = grid_row();
    if index >= batch.rows {
        terminate!();
    }
    let row = batch.row(index);
    let chunk = batch.dense_chunks + row_unit();
    let key = batch.chunk_max(&row, chunk);
    if key != EXCLUDED {
        let token = batch.chunk_token(&row, chunk);
        output[index * output_stride + token as usize] =
            probability(&row, &batch.result(&row), key, token, log);
    }
}
