//! Activations, most of them gated. A unit does one vector, so there is nothing to plan.

mod backward;
mod kernel;
mod launch;

pub use backward::ActivateBackward;
pub use kernel::Activation;
pub(crate) use kernel::activated;
pub use launch::Activate;
