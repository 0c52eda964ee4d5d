//! A consumer plane's accumulators, from the bias to the output.

use super::{ring::Ring, shape::*};
use crate::{
    common::{
        cast::narrow,
        hopper::{barrier, copy, wgmma::Accumulators},
    },
    gemm::{epilogue::*, tiling::Origin},
};
use cubecl::prelude::*;

/// The accumulators at the start of a tile.
#[cube]
pub fn biases<O: Float>(
    epilogue: &Epilogue<O>,
    first: usize,
    is_biased: bool,
    #[comptime] plan: Hopper,
) -> Accumulators {
    let mut sums = Accumulators::zeros(comptime![plan.outputs]);
    if is_biased && epilogue.biases > 0 {
        #[unroll]
        for own in 0..comptime![plan.outputs / 4] {
            let bias = epilogue.bias_at(first + UNIT_POS as usize % 4 * 2 + own / 2 * 8 + own % 2);
            sums.values[own / 2 * 4 + own % 2] = bias;
            sums.values[own / 2 * 4 + own % 2 + 2] = bias;
        }
    }
    sums
}

/// `plane` counts from the first consumer.
#[cube]
pub fn store_tile<O: Float>(
    epilogue: &mut Epilogue<O>,
    sums: &Accumulators,
    ring: &Ring,
    tile: Origin,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    let origin = Origin { token: tile.token + plane as usize * PLANE_TOKENS, output: tile.output };
    if origin.token < epilogue.tokens {
        if comptime![plan.staged > 0] {
            store_staged::<O>(epilogue, sums, ring.staging(plane), origin, plan);
        } else {
            store_directly::<O>(epilogue, sums, origin, plan);
        }
    }
}

/// Neighbouring lanes exchange pairs of sums, so that of each 16 outputs each has four adjacent
/// ones, and a store fills whole sectors of memory.
#[cube]
fn store_directly<O: Float>(
    epilogue: &mut Epilogue<O>,
    sums: &Accumulators,
    origin: Origin,
    #[comptime] plan: Hopper,
) {
    let (is_odd, token) = (UNIT_POS % 2 == 1, origin.token + UNIT_POS as usize % 32 / 4);
    let own_vector = (UNIT_POS % 2 * 2 + UNIT_POS / 2 % 2) as usize;
    #[unroll]
    for run in 0..comptime![plan.outputs / 16] {
        #[unroll]
        for row in 0..2usize {
            let first = comptime![run * 8 + row * 2];
            let mut totals = Float4::empty();
            #[unroll]
            for index in 0..2usize {
                let (left, right) = (sums.values[first + index], sums.values[first + 4 + index]);
                let exchanged = plane_shuffle_xor(select(is_odd, left, right), 1u32);
                totals.insert(index, select(is_odd, exchanged, left));
                totals.insert(index + 2, select(is_odd, right, exchanged));
            }
            let output = origin.output + (run * 4 + own_vector) * VECTOR_SIZE;
            epilogue.store(token + row * 8, output, totals);
        }
    }
}

/// `O` has 16 bits, and the output's rows are whole chunks. Half the lanes each copy out one token.
#[cube]
fn store_staged<O: Float>(
    epilogue: &mut Epilogue<O>,
    sums: &Accumulators,
    staging: u32,
    origin: Origin,
    #[comptime] plan: Hopper,
) {
    let (lane, staged) = (UNIT_POS as usize % 32, comptime![plan.staged]);
    let (token, width) = (origin.token + lane, epilogue.vectors * VECTOR_SIZE);
    let row = staging + (lane % PLANE_TOKENS * comptime![plan.staged_pitch()]) as u32;
    #[unroll]
    for pass in 0..comptime![plan.outputs / staged] {
        copy::await_stores(false);
        #[unroll]
        for run in 0..comptime![staged / 16] {
            let mut values = Vector::<f32, Const<8>>::empty();
            #[unroll]
            for index in 0..8usize {
                values.insert(index, sums.values[comptime![pass * staged / 2 + run * 8 + index]]);
            }
            let words = Vector::<u32, Const<4>>::reinterpret(narrow::<O, Const<8>>(values));
            copy::store_fragment(row + (run * 32 + lane / 16 * 16) as u32, words);
        }
        barrier::fence_async_proxy();
        barrier::sync_lanes();
        let output = origin.output + pass * staged;
        if lane < PLANE_TOKENS && token < epilogue.tokens && output < width {
            let target = epilogue.address() + 2 * (token * width + output) as u64;
            copy::bulk_store(target, row, 2 * min(width - output, staged.runtime()) as u32);
        }
    }
}
