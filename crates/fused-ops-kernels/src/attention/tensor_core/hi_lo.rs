//! An f32 as two f16: the high part is its nearest, and the low part the remainder. In bf16, which has
//! fewer bits, the low part is itself two terms.

use super::layout::lane_sums;
use crate::common::{
    cast::{narrow, to_f32},
    mma::*,
    widen::Halves,
};
use cubecl::prelude::*;
use half::bf16;

/// Scales the low part to the range of the high part, so that it is not subnormal any sooner.
const LOW_GAIN: f32 = 2048.0;

pub type Float4 = Vector<f32, Const<4>>;

/// The parts of a column that a lane supplies. On NVIDIA an even line has the high one, and an odd
/// line the low. On AMD each lane has both.
#[derive(CubeType)]
pub struct Column {
    parts: Sequence<Fragment>,
}

/// How many parts that is.
fn lane_parts(mma: Mma) -> usize {
    if mma.is_nvidia() { 1 } else { 2 }
}

#[cube]
impl Column {
    /// `values` are at most 2^15. The two parts err by at most 2^-23 of a value, or 2^-36. The low
    /// part is 0 where `drops_low`.
    pub fn new(values: Float4, drops_low: bool, #[comptime] mma: Mma) -> Column {
        let low = (values - Float4::cast_from(Halves::cast_from(values))) * Float4::new(LOW_GAIN);
        let mut parts = Sequence::<Fragment>::new();
        #[unroll]
        for index in 0..comptime![lane_parts(mma)] {
            let is_low = if comptime![mma.is_nvidia()] {
                line(mma) % 2 == 1
            } else {
                comptime![index == 1].runtime()
            };
            let own = Fragment::reinterpret(Halves::cast_from(select(is_low, low, values)));
            parts.push(select(is_low && drops_low, Fragment::new(0u32), own));
        }
        Column { parts }
    }

    /// On NVIDIA, for values that are 16-bit floats already. Its low part means nothing.
    pub fn exact(values: Fragment) -> Column {
        let mut parts = Sequence::<Fragment>::new();
        parts.push(values);
        Column { parts }
    }

    /// On NVIDIA. The products of the two must be added.
    pub fn of_bf16(values: Float4, #[comptime] mma: Mma) -> (Column, Column) {
        let is_low = line(mma) % 2 == 1;
        let first = select(is_low, bf16_remainder(values), values);
        let second = select(is_low, bf16_remainder(first), Float4::new(0.0f32));
        (bf16_column(first), bf16_column(second))
    }
}

#[cube]
fn bf16_remainder(values: Float4) -> Float4 {
    values - to_f32::<bf16, Const<4>>(narrow::<bf16, Const<4>>(values))
}

#[cube]
fn bf16_column(values: Float4) -> Column {
    Column::exact(Fragment::reinterpret(narrow::<bf16, Const<4>>(values)))
}

/// Whether it has an f32's range, so that nothing need be scaled.
pub fn is_bf16(mma: Mma) -> bool {
    matches!(mma, Mma::Halves(_, Half::Bf16))
}

/// A lane's sums of rows times both parts of a [`Column`].
#[derive(CubeType)]
pub struct Products {
    /// Of each instruction.
    accumulators: Sequence<Array<Two>>,
    #[cube(comptime)]
    mma: Mma,
}

#[cube]
impl Products {
    pub fn zeros(#[comptime] mma: Mma) -> Products {
        let mut accumulators = Sequence::<Array<Two>>::new();
        #[unroll]
        for _ in 0..comptime![lane_parts(mma)] {
            accumulators.push(zero_accumulators(comptime![2 * lane_sums(mma) / lane_parts(mma)]));
        }
        Products { accumulators, mma }
    }

    /// The whole plane must call.
    pub fn add(&mut self, row: Fragment, last_row: Fragment, column: &Column) {
        let mma = comptime![self.mma];
        #[unroll]
        for index in 0..comptime![lane_parts(mma)] {
            multiply_add(
                row,
                last_row,
                *column.parts.index(index),
                self.accumulators.index_mut(index),
                mma,
            );
        }
    }

    /// Number `index` of the [`lane_sums`], with the whole column.
    pub fn joined(&self, #[comptime] index: usize) -> f32 {
        let is_paired = comptime![self.mma.is_nvidia()];
        let low = if is_paired {
            self.accumulator(0usize, comptime![2 * index + 1])
        } else {
            self.accumulator(1usize, index)
        };
        let gain = comptime![if is_bf16(self.mma) { 1.0 } else { 1.0 / LOW_GAIN }];
        fma(low, gain.runtime(), self.high(index))
    }

    /// The same with the high part alone.
    pub fn high(&self, #[comptime] index: usize) -> f32 {
        self.accumulator(0usize, comptime![if self.mma.is_nvidia() { 2 * index } else { index }])
    }

    fn accumulator(&self, #[comptime] instruction: usize, #[comptime] index: usize) -> f32 {
        self.accumulators.index(instruction)[comptime![index / 2]].extract(comptime![index % 2])
    }
}
