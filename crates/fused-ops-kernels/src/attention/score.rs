//! From a dot product to a score.

use cubecl::prelude::*;

/// The running max before any score. It is finite, so that subtracting it from itself gives 0.
pub const INITIAL_MAX: f32 = f32::MIN;
/// Past this, tanh is 1 in f32, and some devices overflow on the way there.
const TANH_LIMIT: f32 = 20.0;
/// A scale within this factor of 1 may be applied after the max is subtracted.
const MILD: f32 = 1e12;

#[derive(CubeLaunch, CubeType)]
pub struct Scoring {
    /// Divided by the soft cap, if there is one.
    scale: f32,
    cap: f32,
    #[cube(comptime)]
    is_capped: bool,
    /// Whether a score is a positive multiple of its product.
    #[cube(comptime)]
    is_linear: bool,
}

impl Scoring {
    pub fn arg(scale: f32, cap: Option<f32>) -> ScoringLaunch {
        ScoringLaunch::new(
            scale / cap.unwrap_or(1.0),
            cap.unwrap_or(1.0),
            cap.is_some(),
            cap.is_none() && (MILD.recip()..MILD).contains(&scale),
        )
    }
}

#[cube]
impl Scoring {
    pub fn of(&self, product: f32) -> f32 {
        let mut score = product * self.scale;
        if comptime![self.is_capped] {
            score = select(score > TANH_LIMIT, TANH_LIMIT, score);
            score = self.cap * select(score < -TANH_LIMIT, -TANH_LIMIT, score).tanh();
        }
        score
    }

    /// A score over the [`slope`](Self::slope), which mostly takes no arithmetic.
    pub fn unscaled(&self, product: f32) -> f32 {
        if comptime![self.is_linear] { product } else { self.of(product) }
    }

    pub fn slope(&self) -> f32 {
        if comptime![self.is_linear] { self.scale } else { 1.0f32.runtime() }
    }
}
