//! DeepSeek V3 and R1, which have latent attention, and experts in all but the first layers.

use super::keys::{Keys, MAX_HEADS, MAX_SIZE};
use crate::{
    config::{ExpertsConfig, LatentConfig, ModelConfig},
    error::{Error, ensure},
};
use burn_fused_ops::{RopeScaling, RoutingConfig};
use serde_json::json;

pub fn config(keys: Keys) -> Result<ModelConfig, Error> {
    let mut keys = keys.or_named("n_routed_experts", "num_local_experts").or(json!({
        "vocab_size": 129_280, "hidden_size": 7168, "intermediate_size": 18_432, "num_hidden_layers": 61,
        "num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6, "hidden_act": "silu", "eos_token_id": 1, "num_nextn_predict_layers": 1,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "rope_interleave": true, "moe_intermediate_size": 2048, "n_routed_experts": 256,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        "norm_topk_prob": true, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3,
    }));
    keys.0["head_dim"] = keys.0["qk_rope_head_dim"].clone();
    let (plain, has_bias) = (keys.plain_block("hidden_act")?, keys.flag("attention_bias")?);
    ensure!(
        plain.kv_heads == plain.heads,
        Config,
        "num_key_value_heads is not num_attention_heads"
    );

    let rotary_size = plain.head_size;
    let head_size = keys.size("qk_nope_head_dim", MAX_HEADS - rotary_size)? + rotary_size;
    let is_compressed = !keys.0["q_lora_rank"].is_null();
    let latent = LatentConfig {
        query_rank: is_compressed.then(|| keys.size("q_lora_rank", MAX_SIZE)).transpose()?,
        rank: keys.size("kv_lora_rank", MAX_HEADS - rotary_size)?,
        rotary_size,
        value_size: keys.size("v_head_dim", head_size)?,
    };
    Ok(ModelConfig {
        head_size,
        latent: Some(latent),
        experts: Some(experts(&keys, plain.layers.len())?),
        rope: plain.rope.with_interleaved(keys.flag("rope_interleave")?),
        scale: (yarn_gain(&keys, plain.rope.scaling)?.powi(2) / (head_size as f64).sqrt()) as f32,
        qkv_bias: has_bias,
        output_bias: has_bias,
        draft_layers: keys.get::<Option<usize>>("num_nextn_predict_layers")?.unwrap_or(0),
        ..plain
    })
}

/// YaRN's table scales only the rotary columns, so `mscale_all_dim` scales the whole of each query and key.
fn yarn_gain(keys: &Keys, scaling: RopeScaling) -> Result<f64, Error> {
    let factor = match scaling {
        RopeScaling::Yarn(yarn) => yarn.factor,
        RopeScaling::Linear(factor) | RopeScaling::Llama3 { factor, .. } => factor,
        _ => 1.0,
    };
    let own = if keys.0["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" };
    let weight = Keys(keys.0[own].clone()).get::<Option<f64>>("mscale_all_dim")?;
    Ok(1.0 + 0.1 * weight.unwrap_or(0.0) * factor.max(1.0).ln())
}

fn experts(keys: &Keys, layers: usize) -> Result<ExpertsConfig, Error> {
    // DeepSeek's own code reads these, and transformers does not.
    for (key, known) in [
        ("scoring_func", json!("sigmoid")),
        ("topk_method", json!("noaux_tc")),
        ("moe_layer_freq", json!(1)),
    ] {
        let found = &keys.0[key];
        ensure!(
            found.is_null() || *found == known,
            Config,
            "{key} is {found}, and only {known} is supported"
        );
    }
    let routing = RoutingConfig::new(keys.get("num_experts_per_tok")?)
        .with_sigmoid(true)
        .with_groups([keys.get("n_group")?, keys.get("topk_group")?])
        .with_renormalize(keys.flag("norm_topk_prob")?)
        .with_scale(keys.get("routed_scaling_factor")?);
    let (count, dense): (usize, usize) =
        (keys.get("n_routed_experts")?, keys.get("first_k_dense_replace")?);
    routing.validate(count)?;
    let inner = keys.size("moe_intermediate_size", MAX_SIZE)?;
    Ok(ExpertsConfig {
        layers: (0..layers).map(|layer| layer >= dense).collect(),
        count,
        inner,
        shared_inner: Some(inner * keys.size("n_shared_experts", MAX_SIZE / inner)?),
        routing,
        corrects_scores: true,
    })
}
