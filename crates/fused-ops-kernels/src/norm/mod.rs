//! RMS norm, with an optional residual added first.

mod kernel;
mod launch;
mod plan;

pub(crate) use kernel::{Addend, load_sum, store_sum};
pub use launch::{Norm, Residual};
pub use plan::NormPlan;
