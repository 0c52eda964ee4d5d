//! From a `config.json` to a [`ModelConfig`]. An architecture is a file with transformers' defaults for
//! it, and what it changes in the plain block.

mod deepseek;
mod gemma3;
mod keys;
mod llama;
mod mistral;
mod qwen;

use crate::{
    config::ModelConfig,
    error::Error,
    files::{ModelFiles, read_json},
};
use keys::Keys;
pub use keys::TokenIds;
use serde_json::Value;

type Architecture = fn(Keys) -> Result<ModelConfig, Error>;

/// By `model_type`.
const ARCHITECTURES: [(&str, Architecture); 8] = [
    ("llama", llama::config),
    ("mistral", mistral::config),
    ("qwen2", qwen::second),
    ("qwen3", qwen::third),
    ("qwen3_moe", qwen::mixture),
    ("deepseek_v3", deepseek::config),
    ("gemma3_text", gemma3::text),
    ("gemma3", gemma3::multimodal),
];

impl ModelConfig {
    /// Reads the model's `config.json`.
    ///
    /// # Errors
    /// If it is missing or malformed, or as [`parse`](Self::parse).
    pub fn read(files: &ModelFiles) -> Result<Self, Error> {
        let path = files.require("config.json")?;
        Self::parse(&read_json(&path)?)
            .map_err(|error| Error::Config(format!("{}: {error}", path.display())))
    }

    /// Reads a config as transformers does, with its defaults.
    ///
    /// # Errors
    /// If a setting is out of range, or the architecture or a setting is not supported.
    ///
    /// ```
    /// let json = serde_json::json!({"model_type": "mistral", "num_hidden_layers": 2});
    /// let config = burn_fused_models::ModelConfig::parse(&json)?;
    /// assert_eq!((config.kv_heads, config.layers[1].window()), (8, Some(4096)));
    /// # Ok::<(), burn_fused_models::Error>(())
    /// ```
    pub fn parse(json: &Value) -> Result<Self, Error> {
        let kind = &json["model_type"];
        let Some((_, architecture)) = ARCHITECTURES.iter().find(|(name, _)| kind == name) else {
            let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
            return Err(Error::Config(format!(
                "model_type is {kind}, and these are supported: {known}"
            )));
        };
        let keys = Keys(json.clone());
        keys.require_known_quantization()?;
        architecture(keys)
    }
}
