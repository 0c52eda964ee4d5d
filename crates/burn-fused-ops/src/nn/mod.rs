//! Burn modules.

mod experts;
mod fp8_linear;
mod linear;
mod projection;
mod rms_norm;
mod rotary_encoding;

pub use crate::ops::rope::{Rope, RopeConfig};
pub use experts::Experts;
pub use fp8_linear::Fp8Linear;
pub use linear::{Linear, LinearConfig};
pub use projection::Projection;
pub use rms_norm::{GemmaRmsNorm, GemmaRmsNormConfig, RmsNorm, RmsNormConfig};
pub use rotary_encoding::{RotaryEncoding, RotaryEncodingConfig};
