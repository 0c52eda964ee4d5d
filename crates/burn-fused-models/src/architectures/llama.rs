//! Llama 1 to 3, and the many models that share its block.

use super::Keys;
use crate::{
    config::ModelConfig,
    error::{Error, ensure},
};
use serde_json::json;

pub fn config(keys: Keys) -> Result<ModelConfig, Error> {
    let keys = keys.or(json!({
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
        "hidden_act": "silu", "eos_token_id": 2,
    }));
    let (plain, has_bias) = (keys.plain_block("hidden_act")?, keys.flag("attention_bias")?);
    // Transformers would size its cache by a window, but not its mask.
    let window: Option<usize> = keys.get("sliding_window")?;
    ensure!(
        window.is_none_or(|window| window >= plain.context),
        Config,
        "sliding_window is set, which Llama lacks"
    );
    Ok(ModelConfig {
        qkv_bias: has_bias,
        output_bias: has_bias,
        mlp_bias: keys.flag("mlp_bias")?,
        ..plain
    })
}
