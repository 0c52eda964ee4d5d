//! Activations into FP8, with a scale for each 128 columns of a row: as they are, or straight from a
//! gated activation or a norm, with no rounding between.

mod kernel;
mod launch;
pub(crate) mod target;
mod weights;

pub use launch::{QuantizeNorm, pointwise};
pub use target::SMALLEST_SCALE;
pub use weights::quantize_weights;
