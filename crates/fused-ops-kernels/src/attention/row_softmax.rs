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

/// A max this small is scaled with an error far below a weight's rounding.
const NEAR_ZERO: f32 = 64.0;

/// It takes scores as [`Scoring::unscaled`] gives them.
#[derive(CubeType, CubeTypeMut)]
pub struct RowSoftmax {
    /// It may lag behind the largest score, by [`slack`].
    pub maximum: f32,
    /// Of this lane's weights.
    pub total: f32,
}

/// Weights are this power of two too large, which keeps small ones within f16's range.
fn lift(half: Half) -> f32 {
    if half == Half::F16 { 14.0 } else { 0.0 }
}

/// The power of two that weights may grow by before the max follows. As in FlashAttention-4, most blocks
/// then need no correction.
fn slack(half: Half) -> f32 {
    if half == Half::F16 { 1.0 } else { 4.0 }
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
    pub fn advance(
        &mut self,
        largest: f32,
        scoring: &Scoring,
        #[comptime] lanes: LaneSet,
        #[comptime] half: Half,
    ) -> f32 {
        let largest = max_over::<f32>(largest, lanes);
        let growth = (largest - self.maximum) * (scoring.slope() * LOG2_E);
        let follows = growth > f32::new(comptime![slack(half)]);
        let correction = select(follows, exp2(-growth), 1.0);
        self.maximum = select(follows, largest, self.maximum);
        self.total *= correction;
        correction
    }

    /// Adds a score of the block, and returns its weight.
    pub fn weigh(&mut self, score: f32, scoring: &Scoring, #[comptime] half: Half) -> f32 {
        self.weigh_from(self.maximum, score - self.maximum, scoring, half)
    }

    /// Whether [`weigh_from`](Self::weigh_from) 0 would lose too much to rounding.
    pub fn is_far_from_zero(&self, scoring: &Scoring) -> bool {
        (self.maximum * scoring.slope()).abs() > NEAR_ZERO
    }

    /// As [`weigh`](Self::weigh), for a score less `origin`. From 0, that saves a subtraction.
    pub fn weigh_from(
        &mut self,
        origin: f32,
        score: f32,
        scoring: &Scoring,
        #[comptime] half: Half,
    ) -> f32 {
        let slope = scoring.slope() * LOG2_E;
        let offset = fma(origin - self.maximum, slope, f32::new(comptime![lift(half)]));
        let weight = exp2(fma(score, slope, offset));
        self.total += weight;
        weight
    }

    /// The score that the weights are relative to, their sum, and what sums of them are multiplied by to
    /// match. The whole plane must call.
    pub fn stats(
        &self,
        scoring: &Scoring,
        #[comptime] lanes: LaneSet,
        #[comptime] half: Half,
    ) -> (f32, f32, f32) {
        let lowered = f32::new(comptime![(-lift(half)).exp2()]);
        (self.maximum * scoring.slope(), sum_over(self.total, lanes) * lowered, lowered)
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
        let (maximum, total, lowered) = self.stats(scoring, lanes, half);
        finish.factor(coord, maximum, total, records) * lowered
    }
}
