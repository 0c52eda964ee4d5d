//! Rotary position embedding (RoPE), with the per-head QK norm before it and the KV cache write
//! after it, in one launch.

mod head;
mod kernel;
mod latent;
mod launch;

pub use latent::LatentRope;
pub use launch::{HeadNorms, InOut, Rope};
