//! Writes the final probability of every token.

use crate::{
    common::{dependent_launch::await_earlier_kernels, grid::*, weight::*},
    sampling::selection::{batch::*, chunk::*, finish::flag, rank::*, scratch::*, tally::*},
};
use cubecl::prelude::*;

/// A token's share of the kept mass, or its logarithm. Every token of an invalid row has NaN.
#[cube]
pub fn probability(
    row: &Row,
    result: &RowResult,
    key: u32,
    token: u32,
    #[comptime] log: bool,
) -> f32 {
    let scale = result.scale(row);
    let kept = rank_of(key, token) >= result.pivot;
    let probability = if log {
        // Finite even when it overflows, so that -inf always means "not kept".
        let exponent =
            max(-gap(value_of(key), scale.maximum) * scale.inverse_temperature, f32::MIN);
        select(kept, exponent - to_weight(result.mass).ln(), from_bits(NEG_INFINITY_BITS))
    } else {
        select(kept, scale.weight(key) * (1.0 / to_weight(result.mass)), 0.0)
    };
    select(result.status == INVALID, from_bits(NAN_BITS), probability)
}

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
