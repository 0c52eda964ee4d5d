//! What the examples, the benchmark and the test suite share.

pub mod cli;
pub mod device;
pub mod experts;
pub mod gemm;
pub mod layer_shape;
pub mod tensors;
