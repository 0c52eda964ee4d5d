//! Temperature and online softmax, in one pass over rows that fit in registers, and two over longer
//! ones.

mod backward;
mod kernel;
mod launch;
mod plan;
mod stash;
mod stats;
mod tile;

pub use backward::SoftmaxBackward;
pub use launch::Softmax;
pub use plan::SoftmaxPlan;
