//! The GEMM on Hopper's `wgmma`, which multiplies FP8 straight from shared memory.
//!
//! A cube stays resident and walks tiles. Asynchronous copies fill a ring of stages, a block each.
//! The cubes of a cluster have neighbouring tiles, and each fetches its part of a shared operand for
//! all of them. While one warpgroup scales its last products, another has the matrix units.
//!
//! No warpgroup is set aside to issue the copies. That needs `setmaxnreg`, which the assembler
//! ignores under the launch bounds that CubeCL writes.

mod feed;
mod kernel;
mod ptx;
mod ring;
mod shape;

pub use kernel::hopper_gemm;
pub use shape::Hopper;
