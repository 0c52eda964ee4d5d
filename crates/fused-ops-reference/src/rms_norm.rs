//! The RMS norm of one row.

use crate::bounds::{EPSILON, Expected};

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

/// The gradients of the `rows` and of the `weight`, given those of their norms. A row's is a difference,
/// so its error follows the size of its terms.
pub fn rms_norm_gradients(
    rows: &[Vec<f32>],
    weight: &[f32],
    gradients: &[Vec<f32>],
    epsilon: f32,
    gemma: bool,
) -> (Vec<Vec<Expected>>, Vec<Expected>) {
    let width = weight.len() as f64;
    let relative = (16.0 + width.sqrt() + (rows.len() as f64).sqrt()) * EPSILON;
    let mut of_weight = vec![Expected::exactly(0.0); weight.len()];
    let of_row = |(row, gradient): (&Vec<f32>, &Vec<f32>)| {
        let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
        let rms = (squares / width + f64::from(epsilon)).sqrt();
        let normed = |column: usize| f64::from(row[column]) / rms;
        let gained = |column: usize| {
            f64::from(gradient[column]) * (f64::from(weight[column]) + f64::from(gemma))
        };
        let terms = (0..row.len()).map(|column| gained(column) * normed(column) / width);
        let (mean, size): (f64, f64) = (terms.clone().sum(), terms.map(f64::abs).sum());
        for (column, sum) in of_weight.iter_mut().enumerate() {
            let term = f64::from(gradient[column]) * normed(column);
            *sum = Expected { value: sum.value + term, slack: sum.slack + term.abs() * relative };
        }
        let own = |column: usize| Expected {
            value: (gained(column) - normed(column) * mean) / rms,
            slack: (gained(column).abs() + normed(column).abs() * size) / rms * relative,
        };
        (0..row.len()).map(own).collect()
    };
    (rows.iter().zip(gradients).map(of_row).collect(), of_weight)
}
