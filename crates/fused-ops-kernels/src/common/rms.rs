//! The arithmetic of an RMS norm.

use super::math::inverse_sqrt;
use cubecl::prelude::*;

/// The settings of a norm.
#[derive(Debug, Clone, Copy)]
pub struct Rms {
    /// Added to the mean square.
    pub epsilon: f32,
    /// Multiplies by `1 + weight`.
    pub gemma: bool,
}

impl Rms {
    pub(crate) fn arg(self, width: usize) -> RmsParamsLaunch {
        RmsParamsLaunch::new(self.epsilon, 1.0 / width as f32, self.gemma)
    }
}

#[derive(CubeLaunch, CubeType)]
pub(crate) struct RmsParams {
    epsilon: f32,
    per_column: f32,
    #[cube(comptime)]
    gemma: bool,
}

/// Mean squares outside this range may have overflowed, or lost their terms to underflow.
const SAFE_MEANS: [f32; 2] = [power_of_two(-100), power_of_two(120)];
/// Multiplying by one of these three times brings any such row of finite values well inside it.
const RESCALES: [f32; 2] = [power_of_two(30), power_of_two(-30)];

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

#[cube]
impl RmsParams {
    /// What a row with this sum of squares is multiplied by, if its [`rescale`](Self::rescale) is 1.
    pub fn factor(&self, squares: f32) -> f32 {
        inverse_sqrt(squares * self.per_column + self.epsilon)
    }

    /// 1, unless f32 cannot hold the row's squares. Then the row is multiplied by this, which is
    /// exact, and is summed again by [`rescaled_squares`].
    pub fn rescale(&self, squares: f32) -> f32 {
        let mean = squares * self.per_column + self.epsilon;
        let enlarged = select(mean < comptime![SAFE_MEANS[0]], comptime![RESCALES[0]], 1.0f32);
        select(mean > comptime![SAFE_MEANS[1]], comptime![RESCALES[1]], enlarged)
    }

    /// What the rescaled row is multiplied by.
    pub fn rescaled_factor(&self, squares: f32, rescale: f32) -> f32 {
        let cubed = rescale * rescale * rescale;
        let epsilon = self.epsilon * cubed * cubed;
        inverse_sqrt(squares * self.per_column + epsilon) * (rescale * rescale)
    }

    /// Of a row with this sum.
    pub fn mean(&self, sum: f32) -> f32 {
        sum * self.per_column
    }

    pub fn gain<N: Size>(&self, weight: Vector<f32, N>) -> Vector<f32, N> {
        if comptime![self.gemma] { weight + Vector::new(1.0) } else { weight }
    }
}

#[cube]
pub(crate) fn sum_of_squares<N: Size>(values: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..N::value() {
        sum += values.extract(lane) * values.extract(lane);
    }
    sum
}

/// `values` have been multiplied by `rescale` once. Their squares need a larger shift than that,
/// which in the results would push the row's small values out of range.
#[cube]
pub(crate) fn rescaled_squares<N: Size>(values: Vector<f32, N>, rescale: f32) -> f32 {
    sum_of_squares::<N>(values * Vector::new(rescale * rescale))
}
