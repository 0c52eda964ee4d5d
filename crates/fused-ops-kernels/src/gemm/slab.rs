//! A plane's 32 outputs, times groups of 8 tokens, on the m16n8k16 instruction.
//!
//! The weights are its left operand, and go from memory straight to registers. Work goes by half
//! blocks, since a whole one would leave too few registers to overlap the instructions. Four lanes
//! share a row, each with one chunk of the half: the instruction pairs up equal places in its two
//! operands, so any order of the columns will do. Those lanes take four adjacent outputs, so their
//! sums are quads.

use super::{epilogue::*, operand::*, tiling::Corner, widen::*};
use cubecl::{cmma::MmaDefinition, prelude::*};
use half::f16;

pub const LANES: usize = 32;
/// The tokens that one instruction takes.
pub const GROUP: usize = 8;
/// The instructions that half a block takes, each with one word of a lane's chunk.
pub const STEPS: usize = 4;

type Pair = Vector<f16, Const<2>>;
/// A value for each of a lane's two tokens.
pub type Two = Vector<f32, Const<2>>;

/// The token of a lane's `index`th quad of [`Sums`].
#[cube]
pub fn lane_token(index: usize) -> usize {
    index / 2 * GROUP + UNIT_POS as usize % 4 * 2 + index % 2
}

/// The first of the four outputs of a slab that a lane has sums for.
#[cube]
pub fn lane_output() -> usize {
    UNIT_POS as usize % LANES / 4 * QUAD
}

#[cube]
fn lane_chunk(operand: &Operand, half: usize, row: usize) -> Chunk {
    operand.chunk(half / 2, row, half % 2 * 4 + UNIT_POS as usize % 4)
}

/// Rows of half a block, a chunk of each to a lane.
#[derive(CubeType)]
pub struct Codes {
    chunks: Array<Chunk>,
    #[cube(comptime)]
    rows: usize,
}

#[cube]
impl Codes {
    /// A slab has a [`QUAD`] of rows, and tokens have one for each group.
    pub fn new(#[comptime] rows: usize) -> Codes {
        Codes { chunks: Array::new(rows), rows }
    }

    /// Loads the slab that starts at `output`.
    pub fn load_slab(&mut self, weights: &Operand, half: usize, output: usize) {
        #[unroll]
        for row in 0..QUAD {
            self.chunks[row] = lane_chunk(weights, half, output + lane_output() + row);
        }
    }

    /// Loads groups that start at `token`, and then each `stride` further.
    pub fn load_groups(
        &mut self,
        activations: &Operand,
        half: usize,
        token: usize,
        #[comptime] stride: usize,
    ) {
        #[unroll]
        for group in 0..self.rows {
            let row = token + group * stride + UNIT_POS as usize % LANES / 4;
            self.chunks[group] = lane_chunk(activations, half, row);
        }
    }

    /// In f16, as `[row, step]`.
    pub fn widened(&self, #[comptime] converts: bool) -> Array<Pairs> {
        let mut steps = Array::<Pairs>::new(comptime![self.rows * STEPS]);
        #[unroll]
        for row in 0..self.rows {
            let words = self.chunks[row];
            #[unroll]
            for step in 0..STEPS {
                steps[row * STEPS + step] = pairs(words.extract(step), converts);
            }
        }
        steps
    }
}

/// A block's scales, of a slab and of some twos of adjacent tokens.
#[derive(CubeType)]
pub struct Scales {
    slab: f32,
    tokens: Array<Two>,
    #[cube(comptime)]
    twos: usize,
}

#[cube]
impl Scales {
    pub fn new(#[comptime] twos: usize) -> Scales {
        Scales { slab: 0.0, tokens: Array::new(twos), twos }
    }

    /// The twos start at `first.token`, and then each `stride` further.
    pub fn load(
        &mut self,
        activations: &Operand,
        weights: &Operand,
        block: usize,
        first: Corner,
        #[comptime] stride: usize,
    ) {
        self.slab = weights.output_scale(block, first.output);
        #[unroll]
        for two in 0..self.twos {
            let mut scales = Two::empty();
            #[unroll]
            for index in 0..2usize {
                let token = first.token + two * stride + index;
                scales.insert(index, activations.token_scale(block, token));
            }
            self.tokens[two] = scales;
        }
    }

    /// What each token's products of widened codes are multiplied by.
    pub fn factors(&self, #[comptime] converts: bool) -> Array<Two> {
        let slab = Two::new(self.slab * comptime![pair_gain(converts)]);
        let mut factors = Array::<Two>::new(self.twos);
        #[unroll]
        for two in 0..self.twos {
            factors[two] = slab * self.tokens[two];
        }
        factors
    }
}

/// A lane's totals: two quads for each group.
#[derive(CubeType)]
pub struct Sums {
    pub quads: Array<Quad>,
}

#[cube]
impl Sums {
    pub fn zeros(#[comptime] groups: usize) -> Sums {
        let mut quads = Array::<Quad>::new(comptime![2 * groups]);
        #[unroll]
        for index in 0..comptime![2 * groups] {
            quads[index] = Quad::new(0.0f32);
        }
        Sums { quads }
    }

    /// Adds the product of `slab` and some `groups` of tokens, from the group `first` on. Each step
    /// goes through all of them, so that no instruction waits for the one before.
    pub fn add(
        &mut self,
        slab: &Array<Pairs>,
        tokens: &Array<Pairs>,
        factors: &Array<Two>,
        #[comptime] first: usize,
        #[comptime] groups: usize,
    ) {
        let instruction = MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize);
        // For each group, the quad's first two outputs and then its last two.
        let mut products = Sequence::<Array<Two>>::new();
        #[unroll]
        for _ in 0..comptime![2 * groups] {
            let mut zeros = Array::<Two>::new(2usize);
            zeros[0] = Two::new(0.0f32);
            zeros[1] = Two::new(0.0f32);
            products.push(zeros);
        }
        #[unroll]
        for step in 0..STEPS {
            #[unroll]
            for side in 0..2usize {
                let mut left = Array::<Pair>::new(4usize);
                #[unroll]
                for register in 0..4usize {
                    let row = slab[(side * 2 + register % 2) * STEPS + step];
                    left[register] = Pair::reinterpret(row.extract(register / 2));
                }
                #[unroll]
                for group in 0..groups {
                    let (mut right, row) =
                        (Array::<Pair>::new(2usize), tokens[group * STEPS + step]);
                    right[0] = Pair::reinterpret(row.extract(0usize));
                    right[1] = Pair::reinterpret(row.extract(1usize));
                    instruction.execute_inplace(
                        &left,
                        &right,
                        products.index_mut(group * 2 + side),
                    );
                }
            }
        }
        #[unroll]
        for index in 0..comptime![2 * groups] {
            let mut quad = Quad::empty();
            #[unroll]
            for row in 0..QUAD {
                quad.insert(
                    row,
                    products.index(index / 2 * 2 + row / 2)[row % 2].extract(index % 2),
                );
            }
            let factor = Quad::new(factors[index / 2].extract(index % 2));
            self.quads[2 * first + index] = fma(quad, factor, self.quads[2 * first + index]);
        }
    }
}
