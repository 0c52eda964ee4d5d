//! The activations of one row.

use crate::bounds::{EPSILON, Expected};
use std::f64::consts::{PI, SQRT_2};

/// No gate's slope is steeper.
const STEEPEST: f64 = 1.13;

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

    /// The activation of `gate` times `up`, with both their errors carried through.
    pub fn gated(self, gate: Expected, up: Expected) -> Expected {
        let Expected { value, slack } = self.times(gate.value, up.value);
        let carried =
            STEEPEST * gate.slack * (up.value.abs() + up.slack) + gate.value.abs() * up.slack;
        Expected { value, slack: slack + carried }
    }

    /// The gradient of that row, given that of its activation.
    pub fn gradient(self, row: &[f32], gradient: &[f32]) -> Vec<Expected> {
        let (gates, ups) = row.split_at(gradient.len());
        let of_gate = |column: usize| {
            let factor = f64::from(gradient[column]) * ups.get(column).map_or(1.0, |&up| up.into());
            let Expected { value, slack } = self.slope(gates[column].into());
            Expected { value: value * factor, slack: slack * factor.abs() }
        };
        let of_up = |column: usize| self.times(gates[column].into(), gradient[column].into());
        (0..gates.len()).map(of_gate).chain((0..ups.len()).map(of_up)).collect()
    }

    /// Its two terms may cancel, and each errs as the activation does.
    fn slope(self, x: f64) -> Expected {
        let (z, growth) = match self {
            Self::Silu => (x, x),
            Self::Gelu => {
                let density = (-x * x / 2.0).exp() / (2.0 * PI).sqrt();
                return Expected {
                    value: libm::erfc(-x / SQRT_2) / 2.0 + x * density,
                    slack: 8.0 * EPSILON,
                };
            }
            Self::GeluTanh => [1.0, 3.0]
                .map(|times| 2.0 * (2.0 / PI).sqrt() * (x + times * 0.044715 * x.powi(3)))
                .into(),
            Self::GeluQuick => (1.702 * x, 1.702 * x),
        };
        let [share, rest] = [-z, z].map(|exponent| 1.0 / (1.0 + exponent.exp()));
        let bell = growth * share * rest;
        let slack = share * (12.0 + 3.0 * (-z).max(0.0)) + bell.abs() * (20.0 + 3.0 * z.abs());
        Expected {
            value: share + bell,
            slack: slack * EPSILON + (1.0 + growth.abs()) * f64::from(f32::MIN_POSITIVE),
        }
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
