//! Temperature and softmax in one pass over rows that fit in registers, and two over longer ones.

mod kernel;
mod launch;
mod plan;

pub use launch::launch;
pub use plan::SoftmaxPlan;
