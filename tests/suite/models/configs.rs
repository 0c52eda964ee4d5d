//! A config is read as transformers reads it, and what is wrong is named before any tensor is loaded.

use super::*;
use burn_fused_ops::{RopeScaling, Yarn, device_memory, nn::RopeConfig};

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        gemma_has_transformers_defaults,
        yarn_has_transformers_settings,
        deepseek_has_transformers_scale,
        deepseeks_draft_layer_is_left_alone,
        a_generation_config_gives_the_sampling,
        what_is_wrong_is_named_before_the_load,
        a_model_too_large_for_the_device_is_refused,
    );
}

fn gemma_has_transformers_defaults(_: &Device) {
    let config = ModelConfig::parse(&json!({"model_type": "gemma3_text", "num_hidden_layers": 13, "head_dim": 128,
        "query_pre_attn_scalar": 168, "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}))
    .unwrap();
    let full: Vec<usize> =
        (0..13).filter(|&layer| config.layers[layer] == Attention::Full).collect();
    assert_eq!((full, config.layers[0].window()), (vec![5, 11], Some(1024)));
    let ropes = [config.rope, config.sliding_rope.unwrap()].map(|rope| (rope.theta, rope.scaling));
    assert_eq!(ropes, [(1e6, RopeScaling::Linear(8.0)), (1e4, RopeScaling::None)]);
    assert!((config.scale - 0.077_152).abs() < 1e-6);

    let qwen = json!({"model_type": "qwen3", "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": null});
    let config = ModelConfig::parse(&qwen).unwrap();
    assert_eq!((config.head_size, config.kv_heads), (128, 4));
}

fn yarn_has_transformers_settings(_: &Device) {
    let scaling = |own: Value| {
        let config = json!({"max_position_embeddings": 4096, "rope_parameters": own});
        RopeConfig::from_hugging_face(&config, 64).unwrap().scaling
    };
    let implied = json!({"type": "yarn", "factor": null, "original_max_position_embeddings": 512, "beta_fast": 0});
    assert_eq!(scaling(implied), RopeScaling::Yarn(Yarn::new(8.0, 512)));
    let balanced =
        json!({"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1, "truncate": false});
    let want = Yarn::new(40.0, 4096).with_attention_factor(1.0).with_truncate(false);
    assert_eq!(scaling(balanced), RopeScaling::Yarn(want));
}

fn deepseek_has_transformers_scale(_: &Device) {
    let yarn = json!({"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096});
    let config =
        ModelConfig::parse(&json!({"model_type": "deepseek_v3", "rope_scaling": yarn})).unwrap();
    assert!((config.scale - 0.135_234).abs() < 1e-6 && config.rope.interleaved, "{config:?}");
    assert_eq!(
        (config.rope.rotary_dim, config.experts.unwrap().layers[2..4].to_vec()),
        (64, vec![false, true])
    );
}

fn deepseeks_draft_layer_is_left_alone(device: &Device) {
    let shorter = edited("deepseek-v3", |config| config["num_hidden_layers"] = json!(1));
    assert_eq!(load(shorter.path(), in_f32(), device).unwrap().blocks.len(), 1);
    let shortest = edited("deepseek-v3", |config| config["num_hidden_layers"] = json!(0));
    assert_refused(
        load(shortest.path(), in_f32(), device),
        "does not use the tensors [\"model.layers.1.",
    );
}

fn a_generation_config_gives_the_sampling(_: &Device) {
    let read = |keys: Value| {
        let folder = edited("mistral", |_| {});
        fs::write(folder.path().join("generation_config.json"), keys.to_string()).unwrap();
        let files = ModelFiles::open(folder.path()).unwrap();
        GenerationConfig::read(&files, &ModelConfig::read(&files).unwrap())
    };
    let own =
        read(json!({"do_sample": true, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [3, 4]}))
            .unwrap();
    let request = own.request;
    assert_eq!(
        (request.temperature, request.top_k, request.top_p, own.end_tokens),
        (0.6, 50, 0.9, vec![3, 4])
    );
    assert_eq!(
        read(json!({"temperature": 0.6, "typical_p": 0.5})).unwrap().request.temperature,
        0.0
    );
    assert_refused(read(json!({"do_sample": true, "typical_p": 0.5})), "sets typical_p to 0.5");
    assert_refused(read(json!({"do_sample": true, "temperature": -1})), "invalid temperature");
}

fn what_is_wrong_is_named_before_the_load(device: &Device) {
    for (name, keys, cause) in [
        ("mistral", json!({"model_type": "mixtral"}), "model_type is \"mixtral\""),
        ("mistral", json!({"num_hidden_layers": 1_000_000_000_000u64}), "at most 4096"),
        (
            "mistral",
            json!({"num_hidden_layers": 3}),
            "no tensor `model.layers.2.self_attn.q_proj.weight`",
        ),
        ("mistral", json!({"num_hidden_layers": 1}), "does not use the tensors [\"model.layers.1."),
        (
            "mistral",
            json!({"intermediate_size": 51}),
            "[50, 36], where config.json implies [51, 36]",
        ),
        ("mistral", json!({"num_key_value_heads": 0}), "cannot share 0 key-value heads"),
        ("mistral", json!({"head_dim": 9}), "the head size is 9"),
        ("mistral", json!({"sliding_window": 0}), "there is no sliding_window"),
        ("mistral", json!({"rope_parameters": {"rope_type": "longrope"}}), "found \"longrope\""),
        ("llama3", json!({"mlp_bias": false}), "down_proj.bias"),
        (
            "qwen3",
            json!({"attention_bias": true}),
            "no tensor `model.layers.0.self_attn.q_proj.bias`",
        ),
        ("qwen3", json!({"layer_types": ["full_attention"]}), "1 entries, for 2 layers"),
        (
            "qwen3",
            json!({"layer_types": ["full_attention", "linear_attention"]}),
            "`linear_attention`",
        ),
        ("qwen3-moe", json!({"num_local_experts": 6}), "is not part of 6 experts"),
        ("qwen3-moe", json!({"num_local_experts": 8}), "no tensor `model.layers.1.mlp.experts.7."),
        ("qwen3-moe", json!({"num_experts_per_tok": 8}), "top_k: wanted 1 to 7"),
        ("qwen3-moe", json!({"mlp_only_layers": []}), "no tensor `model.layers.0.mlp."),
        (
            "deepseek-v3",
            json!({"moe_intermediate_size": 36, "n_shared_experts": 1}),
            "has the shape [9, 36, 36]",
        ),
        ("deepseek-v3", json!({"n_group": 2}), "a divisor of 9 experts"),
        ("deepseek-v3", json!({"scoring_func": "softmax"}), "scoring_func is \"softmax\""),
        ("deepseek-v3", json!({"num_key_value_heads": 1}), "num_key_value_heads"),
        ("gemma3", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("gemma3", json!({"query_pre_attn_scalar": 0}), "query_pre_attn_scalar is 0"),
    ] {
        let folder = edited(name, |config| {
            config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone())
        });
        let files = ModelFiles::open(folder.path()).unwrap();
        assert_refused(
            Model::load_with(&files, &in_f32(), device, |_| panic!("the load began")),
            cause,
        );
    }
    assert_refused(
        load(folder("qwen3"), in_f32().with_dtype(DType::I32), device),
        "cannot run a model in i32",
    );
}

fn a_model_too_large_for_the_device_is_refused(device: &Device) {
    let config =
        ModelConfig::parse(&json!({"model_type": "llama", "num_hidden_layers": 4096})).unwrap();
    if device_memory(device).is_some() {
        assert_refused(Model::init(config, &in_f32(), device), "weights take 3316.8 GB");
    }
}
