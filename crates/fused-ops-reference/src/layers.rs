//! The layer ops on one row. Each result carries the error that f32 arithmetic may add to it.

use crate::bounds::{EPSILON, Format};
use std::f64::consts::{PI, SQRT_2};

/// A true value, and how far an f32 computation of it may stray.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Expected {
    pub value: f64,
    pub slack: f64,
}

impl Expected {
    /// A value that takes no arithmetic.
    pub fn exactly(value: f32) -> Self {
        Self { value: value.into(), slack: 0.0 }
    }

    /// Whether `got` is this value, computed in f32 and rounded once to `format`.
    pub fn admits(&self, got: f32, format: Format) -> bool {
        let close = (f64::from(got) - self.value).abs()
            <= self.slack + format.rounding(self.value.abs() + self.slack);
        if self.value.is_finite() {
            close
        } else {
            f64::from(got) == self.value || got.is_nan() && self.value.is_nan()
        }
    }
}

/// The sum's roundings fall at random, so they grow with the root of its length; its square root
/// then halves them. The constant covers the inverse root and the products.
pub fn rms_norm(row: &[f32], weight: &[f32], epsilon: f32, gemma: bool) -> Vec<Expected> {
    let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
    let rms = (squares / row.len() as f64 + f64::from(epsilon)).sqrt();
    let relative = (6.0 + (row.len() as f64).sqrt() / 8.0) * EPSILON;
    let normed = |(&value, &weight): (&f32, &f32)| {
        let value = f64::from(value) / rms * (f64::from(weight) + f64::from(gemma));
        Expected { value, slack: value.abs() * relative }
    };
    row.iter().zip(weight).map(normed).collect()
}

/// A function of each element.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "named as in the contract")]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    GeluQuick,
}

impl Activation {
    /// The activation of a row, gated by its second half unless it is quick GELU.
    pub fn of_row(self, row: &[f32]) -> Vec<Expected> {
        if let Self::GeluQuick = self {
            return row.iter().map(|&x| self.times(x.into(), 1.0)).collect();
        }
        let (gates, ups) = row.split_at(row.len() / 2);
        gates.iter().zip(ups).map(|(&gate, &up)| self.times(gate.into(), up.into())).collect()
    }

    fn times(self, x: f64, up: f64) -> Expected {
        let scale = x * up;
        // Roundings in an exponent become a relative error in proportion to it. Past f32's range
        // the sigmoid is 0.
        let sigmoid = |z: f64| {
            let value = scale / (1.0 + (-z).exp());
            let relative = (8.0 + 3.0 * (-z).max(0.0)) * EPSILON;
            Expected {
                value,
                slack: value.abs() * relative + scale.abs() * f64::from(f32::MIN_POSITIVE),
            }
        };
        match self {
            Self::Silu => sigmoid(x),
            // `1 + erf` cancels for negative x, which leaves the absolute error of erf.
            Self::Gelu => Expected {
                value: scale / 2.0 * libm::erfc(-x / SQRT_2),
                slack: scale.abs() * 4.0 * EPSILON,
            },
            Self::GeluTanh => sigmoid(2.0 * (2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))),
            Self::GeluQuick => sigmoid(1.702 * x),
        }
    }
}

/// Rotates a head by a row of the table. Without a row, it is NaN.
pub fn rotate(head: &[Expected], angles: Option<&[f32]>, interleaved: bool) -> Vec<Expected> {
    let Some(angles) = angles else { return vec![Expected::exactly(f32::NAN); head.len()] };
    let (half, mut rotated) = (angles.len() / 2, head.to_vec());
    for pair in 0..half {
        let (first, second) =
            if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + half) };
        let (cos, sin) = (f64::from(angles[pair]), f64::from(angles[half + pair]));
        let mix = |of_first: f64, of_second: f64| {
            let slack = |term: Expected, factor: f64| {
                factor.abs() * (term.slack + term.value.abs() * EPSILON)
            };
            let value = head[first].value * of_first + head[second].value * of_second;
            Expected { value, slack: slack(head[first], of_first) + slack(head[second], of_second) }
        };
        (rotated[first], rotated[second]) = (mix(cos, -sin), mix(sin, cos));
    }
    rotated
}
