//! Mistral, whose layers may slide.

use super::Keys;
use crate::{config::ModelConfig, error::Error};
use serde_json::json;

pub fn config(keys: Keys) -> Result<ModelConfig, Error> {
    let keys = keys.or(json!({
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "sliding_window": 4096, "eos_token_id": 2,
    }));
    let (plain, window) =
        (keys.plain_block("hidden_act")?, keys.get::<Option<usize>>("sliding_window")?);
    Ok(ModelConfig { layers: keys.layers(window, |_| window.is_some())?, ..plain })
}
