//! The sampler: a selection whose settings, history and step live in slots on the device.

pub(super) mod distribution;
pub(super) mod logprobs;

mod finish;
mod launch;

pub use launch::{Logprobs, Step};
pub use logprobs::MAX_TOP_N;
