//! Plain f64 loops and sorts: the oracle for the tests and the benchmark. Nothing here is shared
//! with the code that it checks. Each op that computes something has a file.

pub mod bounds;
pub mod fp8;
pub mod inputs;

mod activation;
mod attention;
pub mod experts;
pub mod gemm;
mod layer_norm;
mod linear;
mod quantize;
mod rms_norm;
mod rope;
pub mod sampling;
mod softmax;

pub use activation::Activation;
pub use attention::{Scoring, attend};
pub use bounds::Expected;
pub use layer_norm::layer_norm;
pub use linear::linear;
pub use quantize::quantization_fault;
pub use rms_norm::{rms_norm, rms_norm_gradients};
pub use rope::rotate;
pub use softmax::{softmax, softmax_gradient};
