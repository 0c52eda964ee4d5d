//! The CubeCL kernels behind `burn-fused-ops`. Depend on that crate instead: this API may change
//! in any release.
//!
//! Each op has a folder, with its plans (plain data), its kernels and their launch.

#![allow(
    clippy::collapsible_if,
    reason = "a comptime test leaves its branch out of a kernel only on its own"
)]

pub mod mask;
pub mod sampler;
pub mod selection;
pub mod softmax;

mod hardware;
mod parts;
mod rows;

pub use hardware::{Hardware, Refusal, Team};
pub use rows::{PerRow, Rows};
