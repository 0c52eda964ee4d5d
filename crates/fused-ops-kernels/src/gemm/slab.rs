//! A plane's 32 outputs, times groups of 8 tokens, on the m16n8k16 instruction.
//!
//! The weights are its left operand, and go from memory straight to registers. Four lanes share a
//! row, and each takes two chunks of a block: the instruction pairs up equal places in the two
//! operands, so any order of the columns will do. Those lanes take four adjacent outputs, so their
//! sums are quads.

use super::{epilogue::*, operand::*, widen::*};
use cubecl::{cmma::MmaDefinition, prelude::*};
use half::f16;

pub const LANES: usize = 32;
/// The tokens that one instruction takes.
pub const GROUP: usize = 8;
/// The instructions that a block takes, each with one word of a lane's two chunks.
pub const STEPS: usize = 8;

type Pair = Vector<f16, Const<2>>;
pub type TokenScales = Vector<f32, Const<2>>;

/// The first of the two tokens of a group that a lane has sums for.
#[cube]
pub fn lane_token() -> usize {
    UNIT_POS as usize % 4 * 2
}

/// The first of the four outputs of a slab that a lane has sums for.
#[cube]
pub fn lane_output() -> usize {
    UNIT_POS as usize % LANES / 4 * QUAD
}

/// A lane's codes of one block of a group of tokens.
#[derive(CubeType)]
pub struct GroupCodes {
    chunks: Array<Chunk>,
    scales: Array<TokenScales>,
}

#[cube]
impl GroupCodes {
    pub fn new(#[comptime] groups: usize) -> GroupCodes {
        GroupCodes { chunks: Array::new(comptime![2 * groups]), scales: Array::new(groups) }
    }

    /// Loads the group that starts at `token` into `slot`.
    pub fn load(&mut self, slot: usize, activations: &Operand, block: usize, token: usize) {
        let row = token + UNIT_POS as usize % LANES / 4;
        let mut scales = TokenScales::empty();
        #[unroll]
        for half in 0..2usize {
            self.chunks[slot * 2 + half] = activations.chunk(block, row, lane_token() + half);
            scales.insert(half, activations.token_scale(block, token + lane_token() + half));
        }
        self.scales[slot] = scales;
    }

    pub fn widened(&self, slot: usize, #[comptime] converts: bool) -> Array<Pairs> {
        let mut steps = Array::<Pairs>::new(STEPS);
        #[unroll]
        for step in 0..STEPS {
            steps[step] = pairs(self.chunks[slot * 2 + step / 4].extract(step % 4), converts);
        }
        steps
    }

    pub fn scales(&self, slot: usize) -> TokenScales {
        self.scales[slot]
    }
}

/// A lane's codes of one block of a slab.
#[derive(CubeType)]
pub struct SlabCodes {
    chunks: Array<Chunk>,
    scale: Array<f32>,
}

#[cube]
impl SlabCodes {
    pub fn new() -> SlabCodes {
        SlabCodes { chunks: Array::new(2 * QUAD), scale: Array::new(1usize) }
    }

    /// Loads the slab that starts at `output`.
    pub fn load(&mut self, weights: &Operand, block: usize, output: usize) {
        #[unroll]
        for index in 0..2 * QUAD {
            let row = output + lane_output() + index / 2;
            self.chunks[index] = weights.chunk(block, row, lane_token() + index % 2);
        }
        self.scale[0] = weights.output_scale(block, output);
    }

    pub fn widened(&self, #[comptime] converts: bool) -> Slab {
        let mut steps = Array::<Pairs>::new(QUAD * STEPS);
        #[unroll]
        for index in 0..QUAD * STEPS {
            steps[index] = pairs(self.chunks[index / 4].extract(index % 4), converts);
        }
        Slab { steps, scale: self.scale[0] * comptime![pair_gain(converts)] }
    }
}

/// One block of a slab, in f16.
#[derive(CubeType)]
pub struct Slab {
    /// `[row of the quad, step]`.
    steps: Array<Pairs>,
    scale: f32,
}

/// A lane's totals: `[group, token of its two]`.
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

    /// Adds one block's product of `slab` and a group of tokens.
    pub fn add(&mut self, group: usize, slab: &Slab, tokens: &Array<Pairs>, scales: TokenScales) {
        let instruction = MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize);
        let mut products = Array::<Vector<f32, Const<2>>>::new(QUAD);
        #[unroll]
        for half in 0..2usize {
            let mut rows = Array::<Vector<f32, Const<2>>>::new(2usize);
            rows[0] = Vector::new(0.0f32);
            rows[1] = Vector::new(0.0f32);
            #[unroll]
            for step in 0..STEPS {
                let mut left = Array::<Pair>::new(4usize);
                let mut right = Array::<Pair>::new(2usize);
                #[unroll]
                for register in 0..4usize {
                    let row = slab.steps[(half * 2 + register % 2) * STEPS + step];
                    left[register] = Pair::reinterpret(row.extract(register / 2));
                }
                #[unroll]
                for register in 0..2usize {
                    right[register] = Pair::reinterpret(tokens[step].extract(register));
                }
                instruction.execute_inplace(&left, &right, &mut rows);
            }
            products[half * 2] = rows[0];
            products[half * 2 + 1] = rows[1];
        }
        #[unroll]
        for token in 0..2usize {
            let mut quad = Quad::empty();
            #[unroll]
            for row in 0..QUAD {
                quad.insert(row, products[row].extract(token));
            }
            let (index, scale) = (group * 2 + token, slab.scale * scales.extract(token));
            self.quads[index] = fma(quad, Quad::new(scale), self.quads[index]);
        }
    }
}
