//! One element of a projection.

use crate::bounds::{EPSILON, Expected};

/// `input · weights + bias`.
///
/// A product meets at most one addition for each eight inputs, and those that join the partial sums.
/// Matrix units may cut where they could round, and a device may flush what is below f32's normals.
pub fn linear(input: &[f32], weights: &[f32], bias: f32) -> Expected {
    let products =
        input.iter().zip(weights).map(|(&left, &right)| f64::from(left) * f64::from(right));
    let terms = products.chain([f64::from(bias)]);
    let (size, inputs) = (terms.clone().map(f64::abs).sum::<f64>(), input.len() as f64);
    let slack = size * (inputs / 8.0 + 40.0) * EPSILON + inputs * f64::from(f32::MIN_POSITIVE);
    Expected { value: terms.sum(), slack }
}
