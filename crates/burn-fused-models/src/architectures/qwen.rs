//! Qwen 2 and 2.5, which have biases before attention, and Qwen 3, which has QK-norm.

use super::Keys;
use crate::{config::ModelConfig, error::Error};
use serde_json::json;

pub fn second(keys: Keys) -> Result<ModelConfig, Error> {
    Ok(ModelConfig { qkv_bias: true, ..shared(keys)? })
}

pub fn third(keys: Keys) -> Result<ModelConfig, Error> {
    let has_bias = keys.flag("attention_bias")?;
    let shared = shared(keys.or(json!({"head_dim": 128})))?;
    Ok(ModelConfig { qkv_bias: has_bias, output_bias: has_bias, head_norms: true, ..shared })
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
