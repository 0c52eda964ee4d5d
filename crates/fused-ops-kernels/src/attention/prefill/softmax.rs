//! One row's online softmax, in each of the lanes that share the row.

use crate::{
    attention::{
        finish::Finish,
        score::{INITIAL_MAX, Scoring},
    },
    common::{Half, math::exp2, reduce::*, view::RowCoord},
};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// It takes scores as [`Scoring::unscaled`] gives them.
#[derive(CubeType, CubeTypeMut)]
pub struct RowSoftmax {
    maximum: f32,
    /// Of this lane's weights.
    total: f32,
}

/// Weights are this power of two too large, which keeps small ones within f16's range.
fn lift(half: Half) -> f32 {
    if half == Half::F16 { 14.0 } else { 0.0 }
}

#[cube]
impl RowSoftmax {
    pub fn new() -> RowSoftmax {
        let mut softmax = RowSoftmax { maximum: 0.0, total: 0.0 };
        softmax.maximum = INITIAL_MAX;
        softmax
    }

    /// Starts a block, given this lane's largest score. It returns what the earlier sums must be
    /// multiplied by. The whole plane must call.
    pub fn advance(&mut self, largest: f32, scoring: &Scoring, #[comptime] lanes: LaneSet) -> f32 {
        let maximum = max(self.maximum, max_over::<f32>(largest, lanes));
        let correction = exp2((self.maximum - maximum) * (scoring.slope() * LOG2_E));
        self.maximum = maximum;
        self.total *= correction;
        correction
    }

    /// Adds a score of the block, and returns its weight.
    pub fn weigh(&mut self, score: f32, scoring: &Scoring, #[comptime] half: Half) -> f32 {
        let lift = f32::new(comptime![lift(half)]);
        let weight = exp2(fma(score - self.maximum, scoring.slope() * LOG2_E, lift));
        self.total += weight;
        weight
    }

    /// What the row's sums are multiplied by, as [`Finish::factor`]. The whole plane must call.
    pub fn factor(
        &self,
        finish: &mut Finish,
        scoring: &Scoring,
        coord: RowCoord,
        records: bool,
        #[comptime] lanes: LaneSet,
        #[comptime] half: Half,
    ) -> f32 {
        let lowered = f32::new(comptime![(-lift(half)).exp2()]);
        let total = sum_over(self.total, lanes) * lowered;
        finish.factor(coord, self.maximum * scoring.slope(), total, records) * lowered
    }
}
