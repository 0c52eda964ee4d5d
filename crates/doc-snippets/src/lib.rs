//! Compiles each Rust block of the README and the docs, in a function whose parameters are the names
//! that the block takes for granted. `build.rs` makes a macro of each block. Nothing here is run.

// A block that no function uses is an error.
#![deny(unused_macros)]
#![allow(dead_code, unused_variables, clippy::too_many_arguments)]

include!(concat!(env!("OUT_DIR"), "/macros.rs"));

mod decoding;

use burn::tensor::{DType, Device, Int, Tensor};
use burn_fused_models::{
    Finish, Generator, GeneratorOptions, Job, JobId, LoadOptions, Model, ModelFiles,
};
use burn_fused_ops::{nn::*, *};
use std::cell::Cell;

fn readme(
    vocab: usize,
    device: Device,
    logits: Tensor<2>,
) -> Result<(), Box<dyn std::error::Error>> {
    readme_1!();
    readme_2!();
    Ok(())
}

fn models(
    files: ModelFiles,
    device: Device,
    prompts: Vec<Vec<u32>>,
    send: fn(JobId, Option<u32>, Option<Finish>),
    tokens: Tensor<2, Int>,
    loss: fn(Tensor<3>) -> Tensor<1>,
) -> Result<(), burn_fused_models::Error> {
    models_1!();
    models_2!();
    models_3!();
    Ok(())
}

fn fp8(
    device: Device,
    norm: RmsNorm,
    attended: Tensor<2>,
    residual: Tensor<2>,
) -> Result<(), Error> {
    fp8_1!();
    Ok(())
}

fn experts(
    checkpoint: Checkpoint,
    device: Device,
    bias: Tensor<1>,
    [shared_gate_up, shared_down]: [Projection; 2],
    [tokens, router_logits]: [Tensor<2>; 2],
) -> Result<(), Error> {
    experts_1!();
    Ok(())
}

fn latent_attention(
    pages: usize,
    device: Device,
    rope: Rope,
    [q_rope, k_rope, latents, q_nope]: [Tensor<3>; 4],
    [key_weights, value_weights]: [Tensor<3>; 2],
    [positions, slots]: [Tensor<1, Int>; 2],
    table: Pages,
    scale: f32,
) -> Result<(), Error> {
    experts_2!();
    Ok(())
}

fn ops() {
    ops_1!();
}

fn sampling(
    vocab: usize,
    device: Device,
    slot: usize,
    prompt_ids: Vec<u32>,
    logits: Tensor<2>,
    slots: Tensor<1, Int>,
    bitmask: Tensor<2, Int>,
) -> Result<(), Error> {
    sampling_1!();
    Ok(())
}

fn speculating_decoder(
    model: Model,
    caches: Vec<KvCache>,
    config: DecoderConfig,
    device: Device,
    (tokens, end): (Vec<u32>, u32),
    send: fn(usize, u32),
) -> Result<(), Error> {
    speculation_1!();
    Ok(())
}

fn verifying(
    mut sampler: Sampler,
    draft_ids: Tensor<2, Int>,
    counts: Tensor<1, Int>,
    [logits, draft_probabilities]: [Tensor<3>; 2],
) {
    speculation_2!();
}

fn warming_up_a_step(
    mut sampler: Sampler,
    model: fn(usize, &mut [KvCache]) -> Tensor<2>,
    mut caches: Vec<KvCache>,
    max_batch: usize,
    device: Device,
    bar: Cell<usize>,
) -> Result<(), Error> {
    warm_up_1!();
    Ok(())
}

fn warming_up_sizes(
    rope_config: RopeConfig,
    cache_config: KvCacheConfig,
    sampler_config: SamplerConfig,
    [max_batch, max_tokens]: [usize; 2],
    device: Device,
    bar: Cell<usize>,
) -> Result<(), Error> {
    warm_up_2!();
    Ok(())
}
