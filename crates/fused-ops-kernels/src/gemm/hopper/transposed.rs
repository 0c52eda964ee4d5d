//! The consumer for a few tokens. The weights take the instruction's 64 rows and the tokens its columns, so
//! little of what is multiplied is padding. A lane's sums are then those of a few outputs, and pass through shared
//! memory on their way out.

use super::{ring::Ring, schedule::*, shape::*};
use crate::{
    activation::activated,
    common::{
        assembly::{load_shared, load_shared_words, store_shared},
        blocks::{BLOCK, CHUNK, CHUNKS},
        cast::rounded,
        hopper::{
            barrier,
            pipeline::Cursor,
            wgmma::{self, Accumulators, GROUP_ROWS, GROUP_UNITS, STEP_OFFSET, STEPS},
        },
    },
    gemm::{Format, epilogue::*, tiling::*},
};
use cubecl::prelude::*;

/// The numbered barrier of the consumers.
const CONSUMERS: u32 = 1;

/// `plane` counts from the first consumer.
#[cube]
pub fn consume<O: Float>(
    epilogue: &mut Epilogue<O>,
    ring: &Ring,
    tiling: &Tiling,
    plane: u32,
    #[comptime] format: Format,
    #[comptime] plan: Hopper,
) {
    let (groups, own_plane) = (comptime![plan.groups()], plane % 4);
    let row = own_plane as usize * PLANE_TOKENS + UNIT_POS as usize % 32 / 4;
    let (mut cursor, mut block) = (Cursor::at(plane / 4), plane as usize / 4);
    for tile in range_stepped(first_tile(plan), tiling.tiles, tile_step(plan)) {
        // Partial sums are added in the order of their first blocks, whichever warpgroup had each.
        let (origin, part) = (own_origin(tiling, tile, plan), block);
        let mut sums = biases::<O>(&*epilogue, origin.output + row, part == 0, plan);
        while block < tiling.blocks {
            ring.pipeline.wait_full(&cursor);
            add_block(&mut sums, ring, &cursor, own_plane, format, plan);
            ring.pipeline.advance_by(&mut cursor, groups);
            block += groups;
        }
        block -= tiling.blocks;
        stage(&sums, ring.staging(0u32), part, row, plan);
        barrier::numbered(CONSUMERS, comptime![groups * GROUP_UNITS], true);
        if comptime![plan.quantizes] {
            store_quantized::<O>(epilogue, ring.staging(0u32), origin, plan);
        } else {
            store::<O>(epilogue, ring.staging(0u32), origin, plan);
        }
        barrier::numbered(CONSUMERS, comptime![groups * GROUP_UNITS], true);
    }
}

/// From a lane's first output and first token to those of its sum `index`.
fn place(index: usize, plan: Hopper) -> (usize, usize) {
    let (slice, within) = (index / (plan.tokens / 2), index % (plan.tokens / 2));
    (slice * GROUP_ROWS + within / 2 % 2 * 8, within / 4 * 8 + within % 2)
}

#[cube]
fn biases<O: Float>(
    epilogue: &Epilogue<O>,
    first: usize,
    is_biased: bool,
    #[comptime] plan: Hopper,
) -> Array<f32> {
    let count = comptime![plan.slices() * plan.tokens / 2];
    let mut sums = Array::<f32>::new(count);
    #[unroll]
    for index in 0..count {
        let output = comptime![place(index, plan).0];
        let same = comptime![(0..index).find(|&other| place(other, plan).0 == output)];
        if comptime![same.is_some()] {
            sums[index] = sums[comptime![same.unwrap()]];
        } else {
            sums[index] = epilogue.bias_at(select(is_biased, first + output, epilogue.biases));
        }
    }
    sums
}

#[cube]
fn add_block(
    sums: &mut Array<f32>,
    ring: &Ring,
    cursor: &Cursor,
    plane: u32,
    #[comptime] format: Format,
    #[comptime] plan: Hopper,
) {
    let (slices, each) = (comptime![plan.slices()], comptime![plan.tokens / 2]);
    let (operands, scales) =
        (comptime![format.operands()], Scales::read(ring.scales(cursor), plane, plan));
    let (tokens, weights) = ring.matrix_offsets(cursor, 0u32);
    let mut products = Sequence::<Accumulators>::new();
    #[unroll]
    for _ in 0..slices {
        products.push(Accumulators::zeros(comptime![plan.tokens]));
    }
    if comptime![plan.feed == Feed::Chunks] {
        barrier::fence_async_proxy();
    }
    wgmma::fence();
    #[unroll]
    for step in 0..STEPS as u32 {
        let right = wgmma::descriptor(tokens + step * STEP_OFFSET);
        #[unroll]
        for slice in 0..slices {
            let skipped = comptime![(slice * GROUP_ROWS * CHUNKS) as u32];
            let left = wgmma::descriptor(weights + skipped + step * STEP_OFFSET);
            if comptime![step == 0] {
                products.index_mut(slice).multiply(left, right, operands);
            } else {
                products.index_mut(slice).multiply_add::<u64>(left, right, operands);
            }
        }
    }
    wgmma::commit();
    #[unroll]
    for slice in 0..slices {
        products.index_mut(slice).wait(0usize);
    }
    ring.pipeline.release(cursor);
    #[unroll]
    for index in 0..slices * each {
        let (slice, own) = (comptime![index / each], comptime![index % each]);
        let scale = scales.weights[slice] * scales.tokens[own / 4 * 2 + own % 2];
        sums[index] = fma(products.index(slice).values[own], scale, sums[index]);
    }
}

/// Of a lane's tokens in a block, and of its plane's outputs in each slice.
#[derive(CubeType)]
struct Scales {
    tokens: Array<f32>,
    weights: Array<f32>,
}

#[cube]
impl Scales {
    fn read(stage: u32, plane: u32, #[comptime] plan: Hopper) -> Scales {
        let (count, slices) = (comptime![plan.tokens / 4], comptime![plan.slices()]);
        let (mut tokens, mut weights) = (Array::<f32>::new(count), Array::<f32>::new(slices));
        #[unroll]
        for number in 0..count {
            let token = UNIT_POS % 4 * 2 + comptime![(number / 2 * 8 + number % 2) as u32];
            tokens[number] = scale_at(stage + token * 4, plan);
        }
        #[unroll]
        for slice in 0..slices {
            let output = slice * GROUP_ROWS + plane as usize * PLANE_TOKENS;
            let number = min(output, comptime![plan.outputs - 1].runtime())
                / comptime![plan.scale_columns()];
            weights[slice] = scale_at(stage + (comptime![plan.tokens] + number) as u32 * 4, plan);
        }
        Scales { tokens, weights }
    }
}

#[cube]
fn scale_at(address: u32, #[comptime] plan: Hopper) -> f32 {
    if comptime![plan.feed == Feed::Blocks] { load_shared(address) } else { 1.0f32.runtime() }
}

/// Lays the sums out with a row for each token. `row` is the lane's first output in the tile.
#[cube]
fn stage(sums: &Array<f32>, staging: u32, part: usize, row: usize, #[comptime] plan: Hopper) {
    let pitch = comptime![plan.staged_pitch()];
    let first = staging
        + ((part * comptime![plan.tokens] + UNIT_POS as usize % 4 * 2) * pitch + row * 4) as u32;
    #[unroll]
    for index in 0..comptime![plan.slices() * plan.tokens / 2] {
        let (output, token) = comptime![place(index, plan)];
        if row + output < comptime![plan.outputs] {
            let target = first + comptime![(token * pitch + output * 4) as u32];
            store_shared(target, u32::reinterpret(sums[index]));
        }
    }
}

#[cube]
fn staged(staging: u32, token: usize, output: usize, #[comptime] plan: Hopper) -> Float4 {
    let (pitch, mut total) = (comptime![plan.staged_pitch()], Float4::new(0.0f32));
    #[unroll]
    for part in 0..comptime![plan.groups()] {
        let row = part * comptime![plan.tokens] + token;
        let (words, mut sums) =
            (load_shared_words(staging + (row * pitch + output * 4) as u32), Float4::empty());
        #[unroll]
        for index in 0..VECTOR_SIZE {
            sums.insert(index, f32::reinterpret(*words.index(index)));
        }
        total += sums;
    }
    total
}

#[cube]
fn store<O: Float>(
    epilogue: &mut Epilogue<O>,
    staging: u32,
    origin: Origin,
    #[comptime] plan: Hopper,
) {
    let (unit, vectors) = (consumer_unit(), comptime![plan.stored() / VECTOR_SIZE]);
    let tokens = held_tokens(epilogue.tokens, origin, plan);
    for index in
        range_stepped(unit, tokens * vectors, comptime![plan.groups() * GROUP_UNITS].runtime())
    {
        let (token, output) = (index / vectors, index % vectors * VECTOR_SIZE);
        let mut sums = staged(staging, token, output, plan);
        if comptime![plan.is_gated] {
            let ups = staged(staging, token, output + comptime![plan.stored()], plan);
            sums = activated::<Const<4>>(sums, comptime![epilogue.gate.unwrap()]) * ups;
        }
        let first = origin.output / comptime![plan.outputs / plan.stored()];
        epilogue.store(origin.token + token, first + output, sums);
    }
}

/// It rounds before the gate, where a separate launch would have stored. So the codes are the same under any plan.
#[cube]
fn store_quantized<O: Float>(
    epilogue: &mut Epilogue<O>,
    staging: u32,
    origin: Origin,
    #[comptime] plan: Hopper,
) {
    let (unit, gate) = (consumer_unit(), comptime![epilogue.gate.unwrap()]);
    let tokens = held_tokens(epilogue.tokens, origin, plan);
    #[comptime]
    if let Output::Quantized(target) = &mut epilogue.output {
        // A plane takes four tokens at a time. Lanes past the last token repeat it, and store nothing.
        for first in range_stepped(
            unit / 32 * 32,
            tokens * CHUNKS,
            comptime![plan.groups() * GROUP_UNITS].runtime(),
        ) {
            let (token, run) = ((first + unit % 32) / CHUNKS, unit % CHUNKS);
            let mut values = Array::<Float4>::new(CHUNK / VECTOR_SIZE);
            #[unroll]
            for index in 0..CHUNK / VECTOR_SIZE {
                let (own, output) = (min(token, tokens - 1), run * CHUNK + index * VECTOR_SIZE);
                let gates = rounded::<O, Const<4>>(staged(staging, own, output, plan));
                let ups = rounded::<O, Const<4>>(staged(staging, own, output + BLOCK, plan));
                values[index] = activated::<Const<4>>(gates, gate) * ups;
            }
            let row = select(token < tokens, origin.token + token, target.rows);
            target.write::<Const<4>>(row, origin.output / 2 / CHUNK + run, &values);
        }
    }
}

/// This unit's place among the consumers'.
#[cube]
fn consumer_unit() -> usize {
    let unit = UNIT_POS as usize;
    unit - GROUP_UNITS.runtime()
}
