//! One query head's attention.

use crate::bounds::{EPSILON, Expected, Format};

/// How a head turns products into weights.
#[derive(Debug, Clone, Copy)]
pub struct Scoring {
    /// Multiplies each dot product.
    pub scale: f32,
    /// Bounds each score.
    pub soft_cap: Option<f32>,
    /// A logit with no value, or -inf.
    pub sink: f32,
    /// What the weights are rounded to before they meet the values. Tensor cores take 16 bits.
    pub weights: Format,
}

impl Scoring {
    /// With no cap and no sink, all in f32.
    pub fn new(scale: f32) -> Self {
        Self { scale, soft_cap: None, sink: f32::NEG_INFINITY, weights: Format::F32 }
    }
}

/// `softmax(scores) × values`, over `tokens` that are each a key and a value, and the log-sum-exp. With
/// none it is zeros, as wide as the query.
///
/// A score's roundings grow with the root of the head size, in proportion to its terms, and each
/// turns into a relative error of a weight and of the total. The exponent's own rounding is in
/// proportion to the score. The sums over the tokens add theirs, by the root of their length.
///
/// With weights of 16 bits, each has that rounding too, and sums may be cut once for each eight terms.
/// In f16 a weight's subnormals start at 2^-28 of the largest.
pub fn attend(
    query: &[f32],
    tokens: &[[&[f32]; 2]],
    scoring: Scoring,
) -> (Vec<Expected>, Expected) {
    let Scoring { scale, soft_cap, sink, weights: format } = scoring;
    let mut largest = 0.0f64;
    let mut score = |key: &[f32]| {
        let terms =
            query.iter().zip(key).map(|(&q, &k)| f64::from(q) * f64::from(k) * f64::from(scale));
        largest = largest.max(terms.clone().map(f64::abs).sum());
        let score: f64 = terms.sum();
        soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh())
    };
    let scores: Vec<f64> = tokens.iter().map(|[key, _]| score(key)).collect();
    let max = scores.iter().copied().fold(f64::from(sink).max(f64::MIN), f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - max).exp()).collect();
    let total = weights.iter().sum::<f64>() + (f64::from(sink) - max).exp();

    let (width, count) = (query.len() as f64, tokens.len() as f64);
    let of_scores = largest * (4.0 + width.sqrt() / 2.0);
    // A device's tanh may err by a few units of 1, however small its result.
    let of_cap = 8.0 * f64::from(soft_cap.unwrap_or(0.0));
    let of_sink = if sink.is_finite() { 2.0 * f64::from(sink).abs() } else { 0.0 };
    let of_cuts = if format == Format::F32 { 0.0 } else { (largest * width + count) / 8.0 };
    let relative = (of_scores + of_cap + of_sink + of_cuts + 24.0 + count.sqrt() / 2.0) * EPSILON;
    let error = |weight: f64| match format {
        Format::F32 => weight * relative,
        Format::F16 => weight * relative + format.rounding(weight * 16_384.0) / 16_384.0,
        Format::Bf16 => weight * relative + format.rounding(weight),
    };
    let errors: Vec<f64> = weights.iter().copied().map(error).collect();
    let column = |column: usize| {
        let values = tokens.iter().map(|[_, value]| f64::from(value[column]) / total);
        let slack = values.clone().zip(&errors).map(|(value, error)| value.abs() * error).sum();
        Expected { value: values.zip(&weights).map(|(value, weight)| value * weight).sum(), slack }
    };
    let log = max + total.ln();
    let slack = relative + 4.0 * (log.abs() + total.ln().abs()) * EPSILON;
    let columns = tokens.first().map_or(query.len(), |[_, value]| value.len());
    ((0..columns).map(column).collect(), Expected { value: log, slack })
}
