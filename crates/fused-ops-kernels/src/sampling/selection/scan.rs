//! The one pass over the logits: a unit summarises a chunk in its registers.

use super::{batch::*, chunk::*, rank::*};
use crate::common::{dependent_launch::await_earlier_kernels, grid::*, weight::*};
use cubecl::prelude::*;

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn scan<F: Float, N: Size>(batch: &mut Batch<F, N>, #[define(F)] _dtype: ElemType) {
    await_earlier_kernels();
    // Backwards, so that the adjusted tokens, with their long chains of loads, start first.
    let chunk = cubes_after(CUBE_POS_X, CUBE_COUNT_X) * CUBE_DIM + UNIT_POS;
    let index = grid_row();
    if index >= batch.rows {
        terminate!();
    }
    // Each branch reads its own row, so that the logits do not wait for the history's length.
    if chunk < batch.dense_chunks {
        let row = batch.row(index);
        let tokens = if comptime![batch.config.unmodified] {
            summarise_unmodified::<F, N>(batch, &row, chunk)
        } else {
            batch.runs(&row, first_token(chunk), RUNS)
        };
        let maximum = max_key(&tokens);
        batch.set_chunk_max(&row, chunk, maximum);
        if row.is_greedy() {
            batch.set_chunk_token(&row, chunk, first_at(&tokens, maximum));
        } else if row.uses_full_mass() {
            let weights =
                exponentiate(&tokens, value_of(maximum), inverse_temperature(row.temperature));
            let sum = pairwise_sum(&weights);
            batch.set_chunk_weight(&row, chunk, sum);
            if comptime![batch.config.draws] && !row.has_top_p() {
                // Drawing here, in case this chunk wins, spares the next launch a second read.
                let fraction = f32::cast_from(row.random as u32 >> 8) / 16_777_216.0;
                batch.set_chunk_token(
                    &row,
                    chunk,
                    tokens.first + offset_at(&weights, fraction * sum),
                );
            }
        }
    } else {
        let row = batch.row(index);
        for chunk in range_stepped(chunk, row.chunks, CUBE_COUNT_X * CUBE_DIM - batch.dense_chunks)
        {
            let adjusted = batch.adjusted_token(&row, chunk - batch.dense_chunks);
            let is_nan = adjusted.bits & !SIGN_BIT > INFINITY_BITS;
            batch.set_chunk_max(&row, chunk, select(is_nan, NAN_KEY, key_of(adjusted.bits)));
            batch.set_chunk_weight(&row, chunk, 1.0);
            batch.set_chunk_token(&row, chunk, adjusted.token);
        }
    }
}

/// Returns the row's own tokens. No store comes between the two reads, so the compiler shares their loads.
#[cube]
fn summarise_unmodified<F: Float, N: Size>(
    batch: &mut Batch<F, N>,
    row: &Row,
    chunk: u32,
) -> Tokens {
    let mut unmodified = batch.row(row.index);
    batch.make_unmodified(&mut unmodified, true);
    let logits = batch.runs(&unmodified, first_token(chunk), RUNS);
    let maximum = max_key(&logits);
    let sum = pairwise_sum(&exponentiate(&logits, value_of(maximum), 1.0f32));
    let tokens = batch.runs(row, first_token(chunk), RUNS);
    batch.set_chunk_max(&unmodified, chunk, maximum);
    batch.set_chunk_weight(&unmodified, chunk, sum);
    tokens
}

#[cube]
fn cubes_after(cube: u32, cubes: u32) -> u32 {
    cubes - 1 - cube
}

/// Three running extremes of the bits give the max and any NaN, more cheaply than making each
/// token's key.
#[cube]
fn max_key(tokens: &Tokens) -> u32 {
    let mut highest_signed = i32::reinterpret(tokens.bits[0]);
    let mut lowest = tokens.bits[0];
    let mut highest = tokens.bits[0];
    #[unroll]
    for position in 1..CHUNK {
        highest_signed = max(highest_signed, i32::reinterpret(tokens.bits[position]));
        lowest = min(lowest, tokens.bits[position]);
        highest = max(highest, tokens.bits[position]);
    }
    let has_nan = highest_signed > INFINITY_BITS as i32 || highest > NEG_INFINITY_BITS;
    let maximum = select(highest_signed >= 0, u32::reinterpret(highest_signed), lowest);
    select(has_nan, NAN_KEY, key_of(maximum))
}

#[cube]
fn first_at(tokens: &Tokens, maximum: u32) -> u32 {
    let wanted = u32::reinterpret(value_of(maximum));
    let compared = select(wanted == 0, !SIGN_BIT, u32::MAX);
    let mut offset = 0u32;
    #[unroll]
    for back in 0..CHUNK {
        let position = CHUNK - 1 - back;
        offset = select(tokens.bits[position] & compared == wanted, token_offset(position), offset);
    }
    tokens.first + offset
}

#[cube]
fn exponentiate(tokens: &Tokens, maximum: f32, inverse_temperature: f32) -> Array<f32> {
    let mut weights = Array::<f32>::new(CHUNK);
    #[unroll]
    for position in 0..CHUNK {
        weights[position] = weight(from_bits(tokens.bits[position]), maximum, inverse_temperature);
    }
    weights
}

/// A pairwise sum is five roundings deep. A running sum's 31 could exceed the 1e-6 that top-p
/// promises.
#[cube]
fn pairwise_sum(weights: &Array<f32>) -> f32 {
    let mut sums = Array::<f32>::new(CHUNK - 1);
    #[unroll]
    for pair in 0..CHUNK / 2 {
        sums[pair] = weights[pair * 2] + weights[pair * 2 + 1];
    }
    #[unroll]
    for pair in 0..CHUNK / 2 - 1 {
        sums[CHUNK / 2 + pair] = sums[pair * 2] + sums[pair * 2 + 1];
    }
    sums[CHUNK - 2]
}

/// The last token with any weight that starts at or before `point`.
#[cube]
fn offset_at(weights: &Array<f32>, point: f32) -> u32 {
    let mut before = 0.0f32;
    let mut offset = 0u32;
    #[unroll]
    for position in 0..CHUNK {
        let weight = weights[position];
        offset = select(before <= point && weight > 0.0, token_offset(position), offset);
        before += weight;
    }
    offset
}
