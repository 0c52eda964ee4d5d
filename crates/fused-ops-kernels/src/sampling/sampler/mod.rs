//! The sampler: a selection whose settings, history and step live in slots on the device.

pub(super) mod logprobs;

mod distribution;
mod finish;
mod launch;

pub use launch::{Logprobs, Step};
