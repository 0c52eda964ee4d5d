//! The CubeCL kernels behind `burn-fused-ops`. Depend on that crate instead: this API may change
//! in any release.
//!
//! Each op has a folder, with its plans (plain data), its kernels and their launch.
//! `docs/architecture.md` defines CubeCL's words: cube, plane and unit.

#![allow(
    clippy::collapsible_if,
    reason = "a comptime test leaves its branch out of a kernel only on its own"
)]

pub mod common;

pub mod activation;
pub mod attention;
pub mod concat;
pub mod experts;
pub mod gemm;
pub mod kv_cache;
pub mod layer_norm;
pub mod quantize;
pub mod rms_norm;
pub mod rope;
pub mod sampling;
pub mod softmax;
pub mod upload;
