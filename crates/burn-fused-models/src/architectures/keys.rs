//! The keys of a `config.json`, and those that every architecture has.

use crate::{
    config::{Attention, ModelConfig},
    error::{Error, ensure},
};
use burn_fused_ops::{Activation, nn::RopeConfig};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

pub const MAX_LAYERS: usize = 1 << 12;
pub const MAX_SIZE: usize = 1 << 24;
/// Of the heads, and of a head's columns, as attention takes them.
pub const MAX_HEADS: usize = 1024;

#[derive(Clone)]
pub struct Keys(pub Value);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id, or a list of them")]
pub enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl TokenIds {
    pub fn into_vec(ids: Option<Self>) -> Vec<u32> {
        match ids {
            None => Vec::new(),
            Some(Self::One(id)) => vec![id],
            Some(Self::Many(ids)) => ids,
        }
    }
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Keys {
    /// With each of `defaults` that it lacks. A key that is null stays so.
    pub fn or(self, mut defaults: Value) -> Self {
        if let (Value::Object(all), Value::Object(own)) = (&mut defaults, self.0) {
            all.extend(own);
        }
        Self(defaults)
    }

    /// With the value of `alias` under `key`, if it has one.
    pub fn or_named(mut self, key: &str, alias: &str) -> Self {
        if let Some(value) = self.0.get(alias).cloned() {
            self.0[key] = value;
        }
        self
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        T::deserialize(&self.0[key]).map_err(|error| Error::Config(format!("{key}: {error}")))
    }

    pub fn flag(&self, key: &str) -> Result<bool, Error> {
        Ok(self.get::<Option<bool>>(key)?.unwrap_or(false))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>, Error> {
        let found: Option<f32> = self.get(key)?;
        let is_valid = found.is_none_or(|value| value.is_normal() && value > 0.0);
        ensure!(is_valid, Config, "{key} is {}, not a positive number", self.0[key]);
        Ok(found)
    }

    pub fn size(&self, key: &str, most: usize) -> Result<usize, Error> {
        let size = self.get(key)?;
        ensure!((1..=most).contains(&size), Config, "{key} is {size}, not 1 to {most}");
        Ok(size)
    }

    /// Llama's block, with no bias. `activation` is the key that names its gate.
    pub fn plain_block(&self, activation: &str) -> Result<ModelConfig, Error> {
        let (hidden, layers) =
            (self.size("hidden_size", MAX_SIZE)?, self.get("num_hidden_layers")?);
        ensure!(
            layers <= MAX_LAYERS,
            Config,
            "num_hidden_layers is {layers}, and at most {MAX_LAYERS} are supported"
        );
        let heads = self.size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = self.get::<Option<usize>>("num_key_value_heads")?.unwrap_or(heads);
        ensure!(
            heads.is_multiple_of(kv_heads),
            Config,
            "{heads} attention heads cannot share {kv_heads} key-value heads"
        );
        let head_size = self.get::<Option<usize>>("head_dim")?.unwrap_or(hidden / heads);
        let is_valid = head_size.is_multiple_of(2) && (2..=MAX_HEADS).contains(&head_size);
        ensure!(
            is_valid,
            Config,
            "the head size is {head_size}, not an even number up to {MAX_HEADS}"
        );
        let epsilon: f32 = self.get("rms_norm_eps")?;
        ensure!(epsilon >= 0.0 && epsilon.is_finite(), Config, "rms_norm_eps is {epsilon}");
        Ok(ModelConfig {
            vocab: self.size("vocab_size", MAX_SIZE)?,
            hidden,
            inner: self.size("intermediate_size", MAX_SIZE)?,
            heads,
            kv_heads,
            head_size,
            latent: None,
            experts: None,
            context: self.size("max_position_embeddings", i32::MAX as usize)?,
            layers: vec![Attention::Full; layers],
            rope: self.rope(head_size)?,
            sliding_rope: None,
            scale: (head_size as f32).sqrt().recip(),
            epsilon,
            activation: self.activation(activation)?,
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            head_norms: false,
            post_norms: false,
            gemma_norms: false,
            embedding_scale: None,
            logit_cap: None,
            is_tied: self.flag("tie_word_embeddings")?,
            end_tokens: TokenIds::into_vec(self.get("eos_token_id")?),
            prefix: "",
            draft_layers: 0,
        })
    }

    pub fn rope(&self, head_size: usize) -> Result<RopeConfig, Error> {
        let rope = RopeConfig::from_hugging_face(&self.0, head_size)?;
        ensure!(
            rope.rotary_dim == head_size,
            Config,
            "partial_rotary_factor is set, which this architecture lacks"
        );
        Ok(rope)
    }

    /// By `layer_types`, or without that key, by whether each layer's number `slides`.
    pub fn layers(
        &self,
        window: Option<usize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Attention>, Error> {
        let count = self.get("num_hidden_layers")?;
        let sliding: Vec<bool> = match self.get::<Option<Vec<LayerType>>>("layer_types")? {
            Some(types) => types.iter().map(|kind| *kind == LayerType::SlidingAttention).collect(),
            None => (0..count).map(slides).collect(),
        };
        ensure!(
            sliding.len() == count,
            Config,
            "layer_types has {} entries, for {count} layers",
            sliding.len()
        );
        let attention = |slides: bool| match window {
            _ if !slides => Ok(Attention::Full),
            Some(window @ 1..) => Ok(Attention::Sliding(window)),
            _ => Err(Error::Config("a layer slides, but there is no sliding_window".into())),
        };
        sliding.into_iter().map(attention).collect()
    }

    /// The tensors show the rest of a format.
    pub fn require_known_quantization(&self) -> Result<(), Error> {
        let quantization = &self.0["quantization_config"];
        let method = &quantization["quant_method"];
        let is_known = quantization.is_null() || method == "fp8" || method == "compressed-tensors";
        ensure!(is_known, Config, "quant_method is {method}, and only blockwise FP8 is supported");
        for name in ["kv_cache_scheme", "transform_config"] {
            let is_set =
                quantization[name].as_object().is_some_and(|settings| !settings.is_empty());
            ensure!(!is_set, Config, "quantization_config has a {name}, which is not supported");
        }
        Ok(())
    }

    fn activation(&self, key: &str) -> Result<Activation, Error> {
        match self.get::<String>(key)?.as_str() {
            "silu" | "swish" => Ok(Activation::SiluAndMul),
            "gelu" => Ok(Activation::GeluAndMul),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanhAndMul),
            other => Err(Error::Config(format!(
                "{key} is {other:?}, and only SiLU and GELU are supported"
            ))),
        }
    }
}
