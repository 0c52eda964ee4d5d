//! Fused GPU kernels for serving LLMs with [Burn](https://burn.dev).
//!
//! - [`Sampler`] goes from logits to token ids on the device, with a request for each row.
//! - [`softmax`] applies a temperature and a softmax in one pass.
//! - [`top_k_top_p`] masks logits without a sort.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use burn_fused_ops::{Request, Sampler, SamplerConfig};
//!
//! let device = Device::flex();
//! let mut sampler = Sampler::new(SamplerConfig::new(4, 1), &device)?;
//! sampler.set_request(0, &Request::default().with_temperature(0.8).with_top_p(0.9).with_seed(7))?;
//!
//! let logits = Tensor::<2>::from_floats([[0.0, 9.0, 1.0, 2.0]], &device);
//! assert_eq!(sampler.sample(logits).tokens.into_scalar::<i32>(), 1);
//! # Ok::<(), burn_fused_ops::Error>(())
//! ```
//!
//! Every op takes f32, f16 and bf16, with any leading dimensions and strides, and computes in f32.
//! A wrong shape, dtype or device panics, as in Burn. A setting from outside returns an [`Error`].

mod check;
mod error;
mod host;
mod mask;
mod ops;
mod per_row;
mod plan;
mod sampler;
mod setters;
mod softmax;

pub use error::Error;
pub use mask::{MaskOptions, top_k_top_p};
pub use ops::{Filter, FusedOps};
pub use per_row::{Temperature, TopP};
pub use plan::Plan;
pub use sampler::{
    Batch, Distribution, History, LogprobSource, Logprobs, Request, Sampled, Sampler, SamplerConfig,
};
pub use softmax::{SoftmaxOptions, softmax, softmax_with};
