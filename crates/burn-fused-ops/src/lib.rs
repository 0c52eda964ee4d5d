//! Fused GPU kernels for serving LLMs with [Burn](https://burn.dev).
//!
//! - [`Sampler`] goes from logits to token ids on the device, with a request for each row.
//! - [`softmax()`] applies a temperature and a softmax in one pass.
//! - [`top_k_top_p`] masks logits without a sort.
//! - [`rms_norm()`], [`add_rms_norm`], [`silu_and_mul`] and [`nn::Rope`], which also writes a
//!   [`KvCache`], each take one launch and one pass over memory.
//! - [`nn::Linear`] multiplies by 16-bit weights, at the memory limit for a few tokens.
//! - [`nn::Fp8Linear`] loads a blockwise FP8 checkpoint, and adds its bias in the GEMM's launch.
//! - [`nn::Experts`] is a mixture of experts, in 16 bits or FP8.
//! - [`Decoder`] prefills prompts, and replays a whole decode step as one graph, with [`KvCache::attend`] for its attention.
//! - [`Speculation`] makes that step verify drafts, and so emit several tokens.
//! - [`warm_up_with`] tunes and compiles a model's step at load, so that no request waits for either.
//! - [`FusedOps`] has every op on a backend's primitives.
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

// With no backend, nothing reads the ops' arguments.
#![cfg_attr(not(any(feature = "flex", feature = "kernels")), allow(dead_code, unused_variables))]

// A folder imports only from those above it.
mod support;

mod tune;

mod ops;

pub mod nn;

mod warmup;

mod decoder;

pub use decoder::{
    DecodeModel, DecodeStep, Decoder, DecoderConfig, DecoderSetup, Flag, Next, Prompt, Sequence,
    Speculation, Tokens,
};
pub use ops::{
    FusedOps,
    activation::{
        Activation, activate_into, gelu_and_mul, gelu_quick, gelu_tanh_and_mul, silu_and_mul,
    },
    attention::{Attended, AttentionOptions, HeadShape, Pages, merge_attention, ragged_attention},
    concat::{concat_mla_absorb_q, concat_mla_k},
    experts::{ExpertsOptions, Routing, RoutingConfig, route},
    gemm::{Fp8Weights, GemmOptions},
    kv_cache::{Downcast, Fp8Buffer, KvCache, KvCacheConfig, downcast_fp8},
    layer_norm::{LayerNormOptions, add_layer_norm, layer_norm},
    linear::{LinearOptions, batched_linear, gated_linear, linear, linear_with},
    quantize::{Fp8Activations, add_rms_norm_fp8, quantize_fp8, rms_norm_fp8, silu_and_mul_fp8},
    rms_norm::{NormOptions, Normed, add_rms_norm, add_rms_norm_into, rms_norm, rms_norm_into},
    rope::{PackedQkv, RopeScaling, Yarn},
    sampling::{
        Batch, Distribution, Drafts, Filter, History, LogprobSource, Logprobs, MaskOptions,
        Request, Sampled, Sampler, SamplerConfig, Temperature, TopP, Verified, top_k_top_p,
    },
    softmax::{SoftmaxOptions, softmax, softmax_with},
    traits::*,
    upload::{MAX_UPLOAD, upload, upload_into},
};
pub use support::{
    checkpoint::Checkpoint,
    device::{device_memory, supports_dtype},
    error::{Error, ErrorSource, check_device},
    output::StepOutput,
};
pub use tune::{
    Plan, PlanSource, Tuning, WarmUpEntry, WarmUpOptions, Workload, merge_tuning_caches,
};
pub use warmup::{WarmUpProgress, WarmUpReport, enable_kernel_cache, warm_up, warm_up_with};

/// The arguments and results of the traits under [`FusedOps`], which hold a backend's primitives.
pub mod primitives {
    pub use crate::ops::{
        attention::{AttentionInputs, AttentionPart, RaggedInputs},
        experts::Mixture,
        gemm::Fp8Layer,
        kv_cache::{KvStores, KvWrite},
        layer_norm::Affine,
        quantize::Fp8Rows,
        rope::{HeadNorms, LatentInputs, MaybeKvStores, RopeCache, RopeInputs, Rotated},
        sampling::{DraftInputs, Drawn, MaybeLogprobs, SamplerInputs, SamplerState},
    };
    pub use crate::support::arguments::{MaybeFloat, MaybeInt};
}
