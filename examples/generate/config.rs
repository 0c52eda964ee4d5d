//! A Llama model's `config.json`.

use crate::files::{ModelFiles, read_json};
use anyhow::{Context, Result, bail, ensure};
use burn_fused_ops::{RopeScaling, nn::RopeConfig};
use fused_ops_workspace::llama::{LayerShape, LlamaShape};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    pub max_position_embeddings: usize,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rope_theta: Option<f64>,
    #[serde(default)]
    rope_scaling: Value,
    /// Where transformers 5 keeps the two above.
    #[serde(default)]
    rope_parameters: Value,
    /// One id, or a list of them.
    #[serde(default)]
    eos_token_id: Value,
}

impl Config {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let path = files.require("config.json")?;
        Self::from_json(read_json(&path)?).with_context(|| path.display().to_string())
    }

    fn from_json(json: Value) -> Result<Self> {
        ensure!(
            json["model_type"] == "llama",
            "model_type is {}, and this example runs \"llama\"",
            json["model_type"]
        );
        for bias in ["attention_bias", "mlp_bias"] {
            ensure!(json[bias] != true, "{bias} is on, which this example lacks");
        }
        let config: Self = serde_path_to_error::deserialize(json)?;
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "{heads} attention heads cannot share {kv_heads} key-value heads"
        );
        ensure!(
            config.head_size().is_multiple_of(2),
            "RoPE needs an even head size, not {}",
            config.head_size()
        );
        ensure!(
            config.rms_norm_eps >= 0.0 && config.rms_norm_eps.is_finite(),
            "rms_norm_eps is {}",
            config.rms_norm_eps
        );
        config.rope(1)?;
        Ok(config)
    }

    /// With room for `positions` tokens.
    pub fn shape(&self, positions: usize) -> Result<LlamaShape> {
        let layer = LayerShape {
            hidden: self.hidden_size,
            inner: self.intermediate_size,
            heads: self.num_attention_heads,
            kv_heads: self.kv_heads(),
            head_size: self.head_size(),
        };
        Ok(LlamaShape {
            vocab: self.vocab_size,
            layers: self.num_hidden_layers,
            layer,
            epsilon: self.rms_norm_eps,
            is_tied: self.tie_word_embeddings,
            rope: self.rope(positions)?,
        })
    }

    fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    fn rope(&self, positions: usize) -> Result<RopeConfig> {
        let rope =
            if self.rope_scaling.is_null() { &self.rope_parameters } else { &self.rope_scaling };
        let number = |name: &str| {
            rope[name].as_f64().with_context(|| format!("the RoPE scaling has no {name}"))
        };
        let scaling = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
            None | Some("default") => RopeScaling::None,
            Some("linear") => RopeScaling::Linear(number("factor")?),
            Some("llama3") => RopeScaling::Llama3 {
                factor: number("factor")?,
                low_freq_factor: number("low_freq_factor")?,
                high_freq_factor: number("high_freq_factor")?,
                original_positions: number("original_max_position_embeddings")? as usize,
            },
            Some(other) => bail!("this example lacks the RoPE scaling {other:?}"),
        };
        let theta = number("rope_theta").ok().or(self.rope_theta).unwrap_or(10_000.0);
        Ok(RopeConfig::new(self.head_size(), positions).with_theta(theta).with_scaling(scaling))
    }

    pub fn ends_at(&self, token: u32) -> bool {
        self.eos_token_id == token
            || self.eos_token_id.as_array().is_some_and(|ids| ids.contains(&token.into()))
    }
}
