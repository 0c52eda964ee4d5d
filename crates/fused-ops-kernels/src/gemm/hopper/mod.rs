//! The GEMM on Hopper's `wgmma`, which multiplies FP8 straight from shared memory.
//!
//! A cube stays resident and walks tiles. Its first warpgroup issues the asynchronous copies that fill
//! a ring of stages, a block each, and hands most of its registers to the others. Those multiply:
//! while one scales its last products, another has the matrix units. The cubes of a cluster have
//! neighbouring tiles, and each fetches its part of a shared operand for all of them.

mod feed;
mod kernel;
mod ptx;
mod ring;
mod shape;

pub use kernel::hopper_gemm;
pub use shape::Hopper;
