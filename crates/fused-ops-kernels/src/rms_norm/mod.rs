//! RMS norm, with an optional residual added first.

mod backward;
mod kernel;
mod launch;
mod plan;

pub use backward::NormBackward;
pub use launch::Norm;
pub use plan::NormPlan;
