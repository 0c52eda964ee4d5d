//! A plane's tile (a warp tile): 32 outputs times groups of tokens, on any [`Mma`]. A group is the
//! columns of one instruction.
//!
//! The weights are the rows, in two *sides* of 16, and go from global memory straight to registers.
//! They are dealt out so that a lane accumulates adjacent outputs, and can store them as vectors.
//! Work goes by *slices* of a block, each of four instructions along K, since more would leave too few
//! registers to overlap them.

use super::{epilogue::*, operand::*, tile::Tile};
use crate::common::{blocks::CHUNKS, mma::*};
use cubecl::prelude::*;

/// The instructions along K that a slice takes.
pub const STEPS: usize = 4;
const SIDES: usize = 2;

/// In a block.
pub fn slices(mma: Mma) -> usize {
    CHUNKS / (mma.parts() * mma.code_words())
}

/// The rows of weights that a lane supplies.
pub fn weight_rows(mma: Mma) -> usize {
    SIDES * mma.lane_rows()
}

/// The vectors of a lane's [`Sums`] for each group.
pub fn group_vectors(mma: Mma) -> usize {
    SIDES * mma.accumulators() / VECTOR_SIZE
}

/// The side and the accumulator that have an element of one of those vectors.
fn source(mma: Mma, vector: usize, element: usize) -> [usize; 2] {
    if mma.is_nvidia() {
        return [element / 2, element % 2 * 2 + vector];
    }
    let output = vector * VECTOR_SIZE + element;
    [output / mma.accumulators(), output % mma.accumulators()]
}

/// The token of vector number `index` in a lane's [`Sums`].
#[cube]
pub fn lane_token(index: usize, #[comptime] mma: Mma) -> usize {
    let first = index / comptime![group_vectors(mma)] * comptime![mma.columns()];
    if comptime![mma.is_nvidia()] { first + part(mma) * 2 + index % 2 } else { first + line(mma) }
}

/// The first output of that vector, in the tile.
#[cube]
pub fn lane_output(index: usize, #[comptime] mma: Mma) -> usize {
    let vectors = comptime![group_vectors(mma)];
    if comptime![mma.is_nvidia()] {
        line(mma) * VECTOR_SIZE
    } else {
        (part(mma) * vectors + index % vectors) * VECTOR_SIZE
    }
}

/// The first output whose weights a lane supplies.
#[cube]
fn first_weight_row(#[comptime] mma: Mma) -> usize {
    let run = comptime![mma.accumulators()];
    if comptime![mma.is_nvidia()] {
        line(mma) * VECTOR_SIZE
    } else {
        line(mma) / run * comptime![SIDES * run] + line(mma) % run
    }
}

/// A lane's part of some rows of a slice.
#[derive(CubeType)]
pub struct Codes<S: CubePrimitive> {
    /// `[row, chunk]`.
    chunks: Array<Chunk>,
    scales: Array<S>,
    #[cube(comptime)]
    rows: usize,
    #[cube(comptime)]
    mma: Mma,
}

/// [`Codes`] as the instruction takes them.
#[derive(CubeType)]
pub struct Fragments<S: CubePrimitive> {
    /// `[row, step]`.
    pub steps: Array<Fragment>,
    pub scales: Array<S>,
}

#[cube]
impl<S: CubePrimitive> Fragments<S> {
    pub fn new(steps: Array<Fragment>, scales: Array<S>) -> Fragments<S> {
        Fragments::<S> { steps, scales }
    }
}

#[cube]
impl<S: CubePrimitive> Codes<S> {
    /// Of weights, a lane has [`weight_rows`] rows. They have one scale, or with a gate the first two are
    /// those of the gate and of the up projection. Of tokens, it has a row for each
    /// group, with the scales of the tokens that it accumulates.
    pub fn new(#[comptime] rows: usize, #[comptime] mma: Mma) -> Codes<S> {
        let chunks = Array::new(comptime![rows * mma.code_words()]);
        Codes::<S> { chunks, scales: Array::new(rows), rows, mma }
    }

    pub fn fragments(&self) -> Fragments<S> {
        let mma = comptime![self.mma];
        let per_chunk = comptime![STEPS / mma.code_words()];
        let mut steps = Array::<Fragment>::new(comptime![self.rows * STEPS]);
        let mut scales = Array::<S>::new(self.rows);
        #[unroll]
        for row in 0..self.rows {
            #[unroll]
            for chunk in 0..comptime![mma.code_words()] {
                let index = comptime![row * mma.code_words() + chunk];
                let codes = self.chunks[index];
                #[unroll]
                for step in 0..per_chunk {
                    steps[index * per_chunk + step] = fragment(codes, step, mma);
                }
            }
            scales[row] = self.scales[row];
        }
        Fragments::<S> { steps, scales }
    }

    /// Loads the operand's `row` as number `own`.
    fn load_row(&mut self, #[comptime] own: usize, operand: &Operand, slice: usize, row: usize) {
        let mma = comptime![self.mma];
        let slices = comptime![slices(mma)];
        #[unroll]
        for chunk in 0..comptime![mma.code_words()] {
            let first = slice % slices * comptime![CHUNKS / slices] + part(mma);
            self.chunks[comptime![own * mma.code_words() + chunk]] =
                operand.chunk(slice / slices, row, first + comptime![chunk * mma.parts()]);
        }
    }
}

/// Loads the tile of weights that starts at `output`.
#[cube]
pub fn load_weights(
    codes: &mut Codes<f32>,
    weights: &Operand,
    tile: &Tile,
    slice: usize,
    output: usize,
) {
    let mma = comptime![codes.mma];
    let spacing = comptime![if mma.is_nvidia() { 1usize } else { mma.accumulators() }];
    let scales = tile.weight_scales(weights, slice / comptime![slices(mma)], output);
    #[unroll]
    for row in 0..codes.rows {
        let own = tile.weight_row(output + first_weight_row(mma) + row * spacing);
        codes.load_row(row, weights, slice, own);
        codes.scales[row] = scales.extract(row % 2 * 2);
    }
}

/// Loads groups that start at `token`, and then each `stride` further. `C` is the tokens of a group
/// that a lane accumulates.
#[cube]
pub fn load_groups<C: Size>(
    codes: &mut Codes<Vector<f32, C>>,
    activations: &Operand,
    tile: &Tile,
    slice: usize,
    token: usize,
    #[comptime] stride: usize,
) {
    let mma = comptime![codes.mma];
    #[unroll]
    for group in 0..codes.rows {
        let first = token + group * stride;
        codes.load_row(group, activations, slice, tile.activation_row(first + line(mma)));
        let mut scales = Vector::<f32, C>::empty();
        #[unroll]
        for index in 0..comptime![mma.lane_rows()] {
            let block = slice / comptime![slices(mma)];
            let row = tile.activation_row(first + lane_token(index, mma));
            scales.insert(index, activations.token_scale(block, row));
        }
        codes.scales[group] = scales;
    }
}

/// A lane's accumulators: [`group_vectors`] for each group.
#[derive(CubeType)]
pub struct Sums {
    pub vectors: Array<Float4>,
    #[cube(comptime)]
    is_gated: bool,
    #[cube(comptime)]
    mma: Mma,
}

#[cube]
impl Sums {
    pub fn zeros(tile: &Tile, #[comptime] groups: usize, #[comptime] mma: Mma) -> Sums {
        let count = comptime![groups * group_vectors(mma)];
        let mut vectors = Array::<Float4>::new(count);
        #[unroll]
        for index in 0..count {
            vectors[index] = Float4::new(0.0f32);
        }
        Sums { vectors, is_gated: comptime![tile.is_gated], mma }
    }

    /// Adds the product of `weight_tile` and some `groups` of tokens, from the group `first` on.
    /// Each step goes through all of them, so that no instruction waits for the one before.
    pub fn add<C: Size>(
        &mut self,
        weight_tile: &Fragments<f32>,
        tokens: &Fragments<Vector<f32, C>>,
        #[comptime] first: usize,
        #[comptime] groups: usize,
    ) {
        let mma = comptime![self.mma];
        let (rows, vectors) = (comptime![mma.lane_rows()], comptime![group_vectors(mma)]);
        // `[group, side]`.
        let mut products = Sequence::<Array<Two>>::new();
        #[unroll]
        for _ in 0..comptime![groups * SIDES] {
            products.push(zero_accumulators(comptime![mma.accumulators()]));
        }
        #[unroll]
        for step in 0..STEPS {
            #[unroll]
            for side in 0..SIDES {
                let row = weight_tile.steps[comptime![side * rows * STEPS + step]];
                let last_row = weight_tile.steps[comptime![((side + 1) * rows - 1) * STEPS + step]];
                #[unroll]
                for group in 0..groups {
                    let column = tokens.steps[group * STEPS + step];
                    let sums = products.index_mut(comptime![group * SIDES + side]);
                    multiply_add(row, last_row, column, sums, mma);
                }
            }
        }
        let mut weight_scales = Float4::new(weight_tile.scales[0] * comptime![mma.gain()]);
        if comptime![self.is_gated] {
            weight_scales.insert(2usize, weight_tile.scales[1] * comptime![mma.gain()]);
            weight_scales.insert(3usize, weight_tile.scales[1] * comptime![mma.gain()]);
        }
        #[unroll]
        for index in 0..comptime![groups * vectors] {
            let (group, mut vector) = (comptime![index / vectors], Float4::empty());
            #[unroll]
            for element in 0..VECTOR_SIZE {
                let place = comptime![source(mma, index % vectors, element)];
                let sums = products.index(comptime![group * SIDES + place[0]]);
                vector.insert(
                    element,
                    sums[comptime![place[1] / 2]].extract(comptime![place[1] % 2]),
                );
            }
            let token_scale = tokens.scales[group].extract(comptime![index % rows]);
            let (own, scale) =
                (comptime![first * vectors + index], weight_scales * Float4::new(token_scale));
            self.vectors[own] = fma(vector, scale, self.vectors[own]);
        }
    }
}
