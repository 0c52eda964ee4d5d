//! The arithmetic of an RMS norm.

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
    pub(crate) fn arg(self, width: usize) -> NormaliserLaunch {
        NormaliserLaunch::new(self.epsilon, 1.0 / width as f32, self.gemma)
    }
}

#[derive(CubeLaunch, CubeType)]
pub(crate) struct Normaliser {
    epsilon: f32,
    per_column: f32,
    #[cube(comptime)]
    gemma: bool,
}

#[cube]
impl Normaliser {
    /// What a row with this sum of squares is multiplied by.
    pub fn factor(&self, squares: f32) -> f32 {
        (squares * self.per_column + self.epsilon).inverse_sqrt()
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
