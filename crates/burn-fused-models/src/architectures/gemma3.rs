//! Gemma 3's language model. Most of its layers slide, with a RoPE of their own.

use super::Keys;
use crate::{
    config::ModelConfig,
    error::{Error, ensure},
};
use serde_json::{Value, json};

/// Its `attn_logit_softcapping` has no effect in transformers, and so has none here.
pub fn text(keys: Keys) -> Result<ModelConfig, Error> {
    let keys = keys.or(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-6, "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "tie_word_embeddings": true, "eos_token_id": 1,
    }));
    ensure!(
        !keys.flag("use_bidirectional_attention")?,
        Config,
        "use_bidirectional_attention is not supported"
    );
    let full = for_layers(&keys, "full_attention", &keys.0["rope_theta"], &keys.0["rope_scaling"]);
    let sliding =
        for_layers(&keys, "sliding_attention", &keys.0["rope_local_base_freq"], &Value::Null);
    let (plain, has_bias) = (full.plain_block("hidden_activation")?, keys.flag("attention_bias")?);
    let period = keys.size("sliding_window_pattern", usize::MAX)?;
    Ok(ModelConfig {
        layers: keys.layers(keys.get("sliding_window")?, |layer| (layer + 1) % period != 0)?,
        sliding_rope: Some(sliding.rope(plain.head_size)?),
        scale: keys
            .positive("query_pre_attn_scalar")?
            .map_or(plain.scale, |scalar| scalar.sqrt().recip()),
        qkv_bias: has_bias,
        output_bias: has_bias,
        head_norms: true,
        post_norms: true,
        gemma_norms: true,
        embedding_scale: Some((plain.hidden as f32).sqrt()),
        logit_cap: keys.positive("final_logit_softcapping")?,
        ..plain
    })
}

/// The models that also see images, of which this is the text half.
pub fn multimodal(keys: Keys) -> Result<ModelConfig, Error> {
    let keys = keys.or(json!({"tie_word_embeddings": true}));
    let text = text(Keys(keys.0["text_config"].clone()))?;
    let end_tokens =
        keys.get::<Option<_>>("eos_token_id")?.map(|ids| super::TokenIds::into_vec(Some(ids)));
    Ok(ModelConfig {
        is_tied: keys.flag("tie_word_embeddings")?,
        logit_cap: None,
        end_tokens: end_tokens.unwrap_or(text.end_tokens.clone()),
        prefix: "language_model.",
        ..text
    })
}

/// The config as one whose layers were all of this `kind`. The other two are the older keys for them.
fn for_layers(keys: &Keys, kind: &str, theta: &Value, scaling: &Value) -> Keys {
    let own =
        Keys(scaling.clone()).or(Keys(keys.0["rope_parameters"][kind].clone()).or(json!({})).0);
    Keys(json!({"rope_theta": theta, "rope_scaling": null, "rope_parameters": own.0}))
        .or(keys.0.clone())
}
