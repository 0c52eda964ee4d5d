//! A consumer plane's accumulators, from the bias to the output.

use super::{ring::Ring, shape::*};
use crate::{
    activation::{Activation, activated},
    common::{
        assembly::opaque,
        blocks::BLOCK,
        cast::{narrow, to_f32},
        hopper::{
            barrier, copy,
            wgmma::{self, Accumulators},
        },
    },
    gemm::epilogue::*,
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

/// `plane` counts from the first consumer. `token` is the output's row for the plane's token `lane % 16`, and
/// is past the last if that has none. The tile starts at `output`.
#[cube]
pub fn store_tile<O: Float>(
    epilogue: &mut Epilogue<O>,
    sums: &Accumulators,
    ring: &Ring,
    token: u32,
    output: usize,
    plane: u32,
    #[comptime] plan: Hopper,
) {
    if (plane_broadcast(token, 0u32) as usize) < epilogue.tokens {
        let (gate, first) =
            (comptime![epilogue.gate], output / comptime![plan.outputs / plan.stored()]);
        if comptime![plan.quantizes] {
            store_quantized::<O>(epilogue, sums, token, first, plan);
        } else if comptime![plan.staged > 0] {
            let (results, staging) = (gated::<f32>(sums, gate, plan), ring.staging(plane));
            store_staged::<O>(epilogue, &results, staging, token as usize, first, plan);
        } else {
            store_directly::<O>(epilogue, &gated::<f32>(sums, gate, plan), token, first, plan);
        }
    }
}

/// A lane has each gate's up projection half its sums further on. Both are first rounded to `R`.
#[cube]
fn gated<R: Float>(
    sums: &Accumulators,
    #[comptime] gate: Option<Activation>,
    #[comptime] plan: Hopper,
) -> Array<f32> {
    let count = comptime![plan.stored() / 2];
    let mut results = Array::<f32>::new(count);
    #[unroll]
    for index in 0..count {
        let mut result = sums.values[index];
        if comptime![gate.is_some()] {
            let both = rounded_pair::<R>(pair(result, sums.values[count + index]));
            let gates = Vector::<f32, Const<1>>::new(both.extract(0usize));
            result = activated::<Const<1>>(gates, comptime![gate.unwrap()]).extract(0usize)
                * both.extract(1usize);
        }
        results[index] = result;
    }
    results
}

#[cube]
fn pair(first: f32, second: f32) -> Vector<f32, Const<2>> {
    let mut pair = Vector::<f32, Const<2>>::new(first);
    pair.insert(1usize, second);
    pair
}

/// As they would be after a store in `R`. LLVM would round each alone, by a far slower instruction.
#[cube]
fn rounded_pair<R: Float>(values: Vector<f32, Const<2>>) -> Vector<f32, Const<2>> {
    let dtype = elem_type_of::<R>();
    if comptime![dtype.size() == 2] {
        let word = opaque(u32::reinterpret(narrow::<R, Const<2>>(values)));
        to_f32::<R, Const<2>>(Vector::<R, Const<2>>::reinterpret(word))
    } else {
        values
    }
}

/// It rounds where separate launches would have stored: after the gate for experts, and otherwise before. So
/// the codes are the same under any plan.
#[cube]
fn store_quantized<O: Float>(
    epilogue: &mut Epilogue<O>,
    sums: &Accumulators,
    token: u32,
    first: usize,
    #[comptime] plan: Hopper,
) {
    let results = if comptime![plan.gathers] {
        gated::<f32>(sums, comptime![epilogue.gate], plan)
    } else {
        gated::<O>(sums, comptime![epilogue.gate], plan)
    };
    #[comptime]
    if let Output::Quantized(target) = &mut epilogue.output {
        #[unroll]
        for row in 0..2usize {
            let mut pairs = Array::<Vector<f32, Const<2>>>::new(BLOCK / 8);
            #[unroll]
            for run in 0..BLOCK / 8 {
                let own = pair(results[run * 4 + row * 2], results[run * 4 + row * 2 + 1]);
                pairs[run] = if comptime![plan.gathers] { rounded_pair::<O>(own) } else { own };
            }
            let own = plane_shuffle(token, UNIT_POS % 32 / 4 + row as u32 * 8);
            target.write_accumulators(own as usize, first / BLOCK, &pairs);
        }
    }
}

#[cube]
fn store_directly<O: Float>(
    epilogue: &mut Epilogue<O>,
    results: &Array<f32>,
    token: u32,
    output: usize,
    #[comptime] plan: Hopper,
) {
    #[unroll]
    for row in 0..2usize {
        let own = plane_shuffle(token, UNIT_POS % 32 / 4 + row as u32 * 8) as usize;
        #[unroll]
        for run in 0..comptime![plan.stored().div_ceil(16)] {
            // A gate may leave half a run, which the even lanes store.
            let is_whole = comptime![(run + 1) * 16 <= plan.stored()];
            let first = comptime![run * 8 + row * 2];
            let second = comptime![if is_whole { first + 4 } else { first }];
            let totals = wgmma::adjacent(results, first, second);
            if is_whole.runtime() || UNIT_POS.is_multiple_of(2) {
                epilogue.store(own, output + (run * 4 + wgmma::own_quad()) * VECTOR_SIZE, totals);
            }
        }
    }
}

/// `O` has 16 bits, and the output's rows are whole chunks. Half the lanes each copy out one token.
#[cube]
fn store_staged<O: Float>(
    epilogue: &mut Epilogue<O>,
    results: &Array<f32>,
    staging: u32,
    token: usize,
    first: usize,
    #[comptime] plan: Hopper,
) {
    let (lane, staged) = (UNIT_POS as usize % 32, comptime![plan.staged]);
    let width = epilogue.vectors * VECTOR_SIZE;
    let row = staging + (lane % PLANE_TOKENS * comptime![plan.staged_pitch()]) as u32;
    #[unroll]
    for pass in 0..comptime![plan.stored() / staged] {
        copy::await_stores(false);
        #[unroll]
        for run in 0..comptime![staged / 16] {
            let mut values = Vector::<f32, Const<8>>::empty();
            #[unroll]
            for index in 0..8usize {
                values.insert(index, results[comptime![pass * staged / 2 + run * 8 + index]]);
            }
            let words = Vector::<u32, Const<4>>::reinterpret(narrow::<O, Const<8>>(values));
            copy::store_fragment(row + (run * 32 + lane / 16 * 16) as u32, words);
        }
        barrier::fence_async_proxy();
        barrier::sync_lanes();
        let output = first + pass * staged;
        if lane < PLANE_TOKENS && token < epilogue.tokens && output < width {
            let target = epilogue.address() + 2 * (token * width + output) as u64;
            copy::bulk_store(target, row, 2 * min(width - output, staged.runtime()) as u32);
        }
    }
}
