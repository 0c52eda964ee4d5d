//! `activations × weightsᵀ + bias`, from FP8 with blockwise scales, or from plain floats.
//!
//! A block is 128 bytes of a row. Every kernel sums one of FP8 on its own, scales it, and adds it to f32
//! accumulators, which one shared epilogue stores. They differ in the instruction that multiplies:
//!
//! | Kernel | Multiplies with |
//! |---|---|
//! | `hopper` | `wgmma`, from shared memory |
//! | `decode`, `tiles` | The chip's [`Mma`](crate::common::Mma), on fragments in registers |
//! | `cooperative` | WMMA, on opaque 16×16×16 fragments |
//! | `plain` | f32 multiply-adds |
//!
//! Each also runs a grouped GEMM, and can apply a gate.

mod catalog;
mod cooperative;
mod cost_model;
mod decode;
mod epilogue;
mod grouped_plan;
pub(crate) mod groups;
mod hopper;
mod launch;
mod operand;
mod plain;
mod plan;
mod plane_tile;
mod ranking;
mod tile;
mod tiles;
mod tiling;

pub use grouped_plan::{GroupedPlan, GroupedShape};
pub use groups::{Groups, TileTable};
pub use launch::{Destination, Gemm, Operands};
pub use operand::Format;
pub use plan::{GemmPlan, MAX_INPUTS, MAX_ROWS};
