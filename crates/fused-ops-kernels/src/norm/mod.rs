//! RMS norm, with an optional residual added first.

mod kernel;
mod launch;
mod plan;

pub use launch::{Norm, Residual};
pub use plan::NormPlan;
