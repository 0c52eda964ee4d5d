//! Plain f64 loops and sorts: the oracle for the tests and the benchmark. Nothing here is shared
//! with the code that it checks.

pub mod attention;
pub mod bounds;
pub mod fp8;
pub mod gemm;
pub mod inputs;
pub mod layers;
pub mod sampling;
