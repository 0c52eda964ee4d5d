//! The top-k/top-p mask, and the sampler.

#[cfg(feature = "autodiff")]
mod autodiff;
mod backend;
mod batch;
mod config;
#[cfg(feature = "kernels")]
mod cube;
mod drafts;
#[cfg(feature = "flex")]
mod fallback;
mod host;
mod host_speculation;
mod kept;
mod logits;
mod mask;
mod per_row;
mod request;
mod sampler;
#[cfg(feature = "kernels")]
mod slots;
mod speculation;
mod tune;

pub use backend::{
    DraftInputs, Drawn, Filter, MaybeLogprobs, SamplerInputs, SamplerState, SamplingOps,
};
pub use batch::{Batch, Distribution, Logprobs, Sampled};
pub use config::{LogprobSource, SamplerConfig};
pub use drafts::{Drafts, Verified};
pub use host::advance;
pub use kept::{Kept, Truncation};
pub use logits::logits_harness;
pub use mask::{MaskOptions, top_k_top_p};
#[cfg(feature = "flex")]
pub use per_row::is_temperature;
pub use per_row::{Temperature, TopP};
pub use request::{History, Request};
pub use sampler::Sampler;
