//! A sampler's state on the device: a slot for each request, with its settings, history and step.

pub(super) mod history;
pub(super) mod layout;
pub(super) mod random;
pub(super) mod view;

mod state;

pub use layout::{Layout, Progress, Settings};
pub use random::{random_bits, verification_bits};
pub use state::{SlotMap, State};
