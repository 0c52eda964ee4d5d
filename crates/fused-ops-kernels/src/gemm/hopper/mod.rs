//! The GEMM on Hopper's tensor cores with `wgmma`, which multiplies straight from shared memory.
//!
//! The kernel is persistent and warp-specialised. A cube's first warpgroup is the producer: it
//! issues the copies that fill a ring buffer of stages, a block each, and gives most of its
//! registers to the consumers. Those multiply: while one scales its last products, another has the
//! tensor cores. The cubes of a cluster have neighbouring tiles, and each multicasts its part of a
//! shared operand to all of them. A few tokens have a consumer of their own, in `transposed`.

mod consumer;
mod gathered;
mod halves;
mod kernel;
mod ring;
mod scaled;
mod schedule;
mod shape;
mod split;
mod store;
mod transposed;

pub use kernel::hopper_gemm;
pub use shape::{Feed, Hopper};
