//! A plane's 16 query rows on any [`Mma`].
//!
//! A lane accumulates the scores of its own rows, so they serve as its fragment of the next product
//! as they are. On NVIDIA the queries are the instruction's rows, and on AMD its columns. The other
//! operand's lines are dealt out so that a lane gets runs of four adjacent keys, or output columns.

use crate::common::mma::{Fragment, Mma, Two, line, multiply_add, part, zero_accumulators};
use cubecl::prelude::*;

/// The values in a [`Fragment`], and in a [`Chunk`].
pub const QUAD: usize = 4;
pub const CHUNK: usize = 8;

pub type Chunk = Vector<u32, Const<4>>;

/// The sums that an instruction gives a lane for one row.
pub fn row_sums(mma: Mma) -> usize {
    mma.accumulators() / mma.lane_rows()
}

/// One `column` of the chunks of four keys.
#[cube]
pub fn transposed(chunks: &Array<Chunk>, #[comptime] column: usize) -> Fragment {
    let (word, mut fragment) = (comptime![column / 2], Fragment::empty());
    #[unroll]
    for pair in 0..2usize {
        let (low, high) = (chunks[2 * pair].extract(word), chunks[2 * pair + 1].extract(word));
        let both = if comptime![column.is_multiple_of(2)] {
            (low & 0xFFFF) | (high << 16)
        } else {
            (low >> 16) | (high & 0xFFFF_0000)
        };
        fragment.insert(pair, both);
    }
    fragment
}

/// The key, or the output column, that this lane supplies to instruction number `index`.
#[cube]
pub fn supplied(#[comptime] index: usize, #[comptime] mma: Mma) -> usize {
    if comptime![mma.is_nvidia()] {
        line(mma) / 2 * QUAD + line(mma) % 2 + comptime![index / 2 * 16 + index % 2 * 2]
    } else {
        line(mma) + comptime![index * 16]
    }
}

/// The key, or the output column, of a row's sum number `index` in this lane.
#[cube]
pub fn summed(#[comptime] index: usize, #[comptime] mma: Mma) -> usize {
    let run = comptime![16 / mma.parts()];
    part(mma) * run + comptime![index / run * 16 + index % run]
}

/// A lane's sums for its rows, over some keys or output columns.
#[derive(CubeType)]
pub struct Sums {
    /// Of each instruction.
    accumulators: Sequence<Array<Two>>,
    #[cube(comptime)]
    mma: Mma,
}

#[cube]
impl Sums {
    pub fn zeros(#[comptime] width: usize, #[comptime] mma: Mma) -> Sums {
        let mut accumulators = Sequence::<Array<Two>>::new();
        #[unroll]
        for _ in 0..comptime![width / mma.columns()] {
            accumulators.push(zero_accumulators(comptime![mma.accumulators()]));
        }
        Sums { accumulators, mma }
    }

    /// `own` and `last_own` are of the lane's rows. The whole plane must call.
    pub fn add(
        &mut self,
        #[comptime] instruction: usize,
        own: Fragment,
        last_own: Fragment,
        other: Fragment,
    ) {
        let (mma, sums) = (comptime![self.mma], self.accumulators.index_mut(instruction));
        if comptime![mma.is_nvidia()] {
            multiply_add(own, last_own, other, sums, mma);
        } else {
            multiply_add(other, other, own, sums, mma);
        }
    }

    pub fn get(&self, #[comptime] row: usize, #[comptime] index: usize) -> f32 {
        let each = comptime![row_sums(self.mma)];
        let place = comptime![row * each + index % each];
        self.accumulators.index(comptime![index / each])[comptime![place / 2]]
            .extract(comptime![place % 2])
    }

    pub fn scale(&mut self, #[comptime] row: usize, factor: f32) {
        let pairs = comptime![row_sums(self.mma) / 2];
        #[unroll]
        for instruction in 0..self.accumulators.len() {
            let sums = self.accumulators.index_mut(instruction);
            #[unroll]
            for pair in 0..pairs {
                sums[comptime![row * pairs + pair]] *= Two::new(factor);
            }
        }
    }
}
