//! The CubeCL kernels behind `burn-fused-ops`. Depend on that crate instead: this API may change
//! in any release.
//!
//! Each op has a module, with its plans (plain data), its kernels and their launch.

#![allow(
    clippy::collapsible_if,
    reason = "a comptime test leaves its branch out of a kernel only on its own"
)]

pub mod activation;
pub mod attention;
pub mod blocks;
pub mod concat;
pub mod gemm;
pub mod listing;
pub mod mask;
pub mod norm;
pub mod overwrite;
pub mod quantize;
pub mod rope;
pub mod sampler;
pub mod selection;
pub mod softmax;
pub mod store;
pub mod upload;

mod hardware;
mod heads;
mod parts;
mod rows;

pub use hardware::{Hardware, Matrices, Refusal, Team};
pub use heads::Heads;
pub use parts::rms::Rms;
pub use rows::{PerRow, Rows};

/// Part of a tuned plan's key. Raise it when a change to the kernels changes which plan is fastest.
pub const KERNEL_VERSION: u32 = 1;
