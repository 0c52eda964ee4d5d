//! The softmax of one row.

use crate::{
    bounds::{EPSILON, Expected},
    sampling::exponents,
};

/// Each token's probability, or `None` for a dead row.
pub fn softmax(logits: &[f32], temperature: f32) -> Option<Vec<f64>> {
    let exponents = exponents(logits, temperature)?;
    if temperature == 0.0 {
        let best = exponents.iter().position(|&exponent| exponent == 0.0);
        return Some((0..logits.len()).map(|token| f64::from(Some(token) == best)).collect());
    }
    let total: f64 = exponents.iter().map(|exponent| exponent.exp()).sum();
    Some(exponents.iter().map(|exponent| exponent.exp() / total).collect())
}

/// The gradient of the logits, given that of their `probabilities`.
pub fn softmax_gradient(
    probabilities: &[f32],
    gradient: &[f32],
    temperature: f32,
) -> Vec<Expected> {
    let drawable = |(&share, &own): (&f32, &f32)| {
        (f64::from(share), if share == 0.0 { 0.0 } else { own.into() })
    };
    let pairs = probabilities.iter().zip(gradient).map(drawable);
    let terms = pairs.clone().map(|(share, own)| share * own);
    let (mean, size): (f64, f64) = (terms.clone().sum(), terms.map(f64::abs).sum());
    let slope = if temperature == 0.0 { 0.0 } else { f64::from(temperature).recip() };
    let relative = (8.0 + (gradient.len() as f64).sqrt() / 2.0) * EPSILON;
    let of_logit = |(share, own): (f64, f64)| Expected {
        value: share * (own - mean) * slope,
        slack: share * (own.abs() + size) * slope * relative,
    };
    pairs.map(of_logit).collect()
}
