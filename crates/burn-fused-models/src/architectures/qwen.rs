//! Qwen 2 and 2.5, which have biases before attention, and Qwen 3, which has QK-norm and perhaps experts.

use super::keys::{Keys, MAX_LAYERS, MAX_SIZE};
use crate::{
    config::{ExpertsConfig, ModelConfig},
    error::Error,
};
use burn_fused_ops::RoutingConfig;
use serde_json::json;

pub fn second(keys: Keys) -> Result<ModelConfig, Error> {
    Ok(ModelConfig { qkv_bias: true, ..shared(keys)? })
}

pub fn third(keys: Keys) -> Result<ModelConfig, Error> {
    let has_bias = keys.flag("attention_bias")?;
    let shared = shared(keys.or(json!({"head_dim": 128})))?;
    Ok(ModelConfig { qkv_bias: has_bias, output_bias: has_bias, head_norms: true, ..shared })
}

/// With a window, every layer slides.
pub fn mixture(keys: Keys) -> Result<ModelConfig, Error> {
    let mut keys = keys.or_named("num_experts", "num_local_experts").or(json!({
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
        "head_dim": null, "decoder_sparse_step": 1, "moe_intermediate_size": 768, "num_experts_per_tok": 8,
        "num_experts": 128,
    }));
    (keys.0["max_window_layers"], keys.0["layer_types"]) = (json!(0), json!(null));
    let (dense, count) = (third(keys.clone())?, keys.get("num_experts")?);
    if count == 0 {
        return Ok(dense);
    }
    let step = keys.size("decoder_sparse_step", MAX_LAYERS)?;
    let dense_layers = keys.get::<Option<Vec<usize>>>("mlp_only_layers")?.unwrap_or_default();
    let is_sparse =
        |layer: usize| (layer + 1).is_multiple_of(step) && !dense_layers.contains(&layer);
    let routing = RoutingConfig::new(keys.get("num_experts_per_tok")?)
        .with_renormalize(keys.flag("norm_topk_prob")?);
    routing.validate(count)?;
    let experts = ExpertsConfig {
        layers: (0..dense.layers.len()).map(is_sparse).collect(),
        count,
        inner: keys.size("moe_intermediate_size", MAX_SIZE)?,
        shared_inner: None,
        routing,
        corrects_scores: false,
    };
    Ok(ModelConfig { experts: Some(experts), ..dense })
}

fn shared(keys: Keys) -> Result<ModelConfig, Error> {
    let keys = keys.or(json!({
        "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 22_016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "sliding_window": 4096, "max_window_layers": 28,
    }));
    let plain = keys.plain_block("hidden_act")?;
    let window: Option<usize> =
        if keys.flag("use_sliding_window")? { keys.get("sliding_window")? } else { None };
    let first_sliding: usize = keys.get("max_window_layers")?;
    Ok(ModelConfig {
        layers: keys.layers(window, |layer| window.is_some() && layer >= first_sliding)?,
        ..plain
    })
}
