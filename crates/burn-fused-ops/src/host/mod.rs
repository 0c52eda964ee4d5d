//! One row on the host, under the kernels' contract. Flex and the host sampler use these.

pub(crate) mod fp8;
mod kept;
#[cfg(feature = "flex")]
pub(crate) mod layers;

pub(crate) use kept::{Kept, Truncation};

/// Rewrites a row of logits as probabilities.
#[cfg(feature = "flex")]
pub(crate) fn softmax(row: &mut [f32], temperature: f32) {
    let unfiltered = Truncation { temperature, min_p: 0.0, top_k: 0, top_p: 1.0 };
    match Kept::find(row, unfiltered).filter(|_| crate::error::is_temperature(temperature)) {
        Some(kept) => kept.write_shares(row, false),
        None => row.fill(f32::NAN),
    }
}

/// Sets the logits that `truncation` drops to -inf.
#[cfg(feature = "flex")]
pub(crate) fn mask(row: &mut [f32], truncation: Truncation) {
    let Some(kept) = Kept::find(row, truncation) else { return };
    for (token, logit) in (0..).zip(row) {
        if !kept.holds(token, *logit) {
            *logit = f32::NEG_INFINITY;
        }
    }
}
