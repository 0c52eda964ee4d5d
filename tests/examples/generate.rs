use crate::*;
use serde_json::json;
use tempfile::TempDir;

/// A model of no layers, in which "a" is followed by "b", and "b" by the end.
fn tiny_model() -> TempDir {
    let folder = TempDir::new().unwrap();
    let config = json!({"model_type": "llama", "vocab_size": 3, "hidden_size": 2, "intermediate_size": 2,
        "num_hidden_layers": 0, "num_attention_heads": 1, "max_position_embeddings": 8, "rms_norm_eps": 1e-6,
        "eos_token_id": [2]});
    let tokenizer = json!({"pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "end": 2}, "unk_token": "end"}});
    let template = json!({"chat_template": "{{ messages[0].content }}"});
    for (file, json) in [
        ("config.json", config),
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", template),
    ] {
        // As an editor on Windows saves it.
        std::fs::write(folder.path().join(file), format!("\u{feff}{json:#}").replace('\n', "\r\n"))
            .unwrap();
    }
    let weights = [
        ("model.embed_tokens.weight".into(), vec![3, 2], vec![1.0, 0.0, 0.0, 1.0, 1.0, 1.0]),
        ("model.norm.weight".into(), vec![2], vec![1.0, 1.0]),
        ("lm_head.weight".into(), vec![3, 2], vec![0.0, 0.0, 99.0, 0.0, 0.0, 99.0]),
    ];
    write_tensors(&folder.path().join("model.safetensors"), &weights);
    folder
}

#[test]
fn generate_runs_a_folder_and_names_what_is_wrong() {
    let folder = tiny_model();
    let generate = |prompt| {
        run(
            "generate",
            &["--model", folder.path().to_str().unwrap(), "--device", "flex", "--prompt", prompt],
        )
    };
    let output = generate("a");
    let stderr = String::from_utf8(output.stderr.clone()).unwrap();
    assert!(stderr.contains("device: flex") && stderr.contains("tokens/s"), "{stderr}");
    assert_eq!(stdout(output), "b\n");
    assert_refused(generate("a a a a a a a a"), "the model's context is 8");

    let config = folder.path().join("config.json");
    let good = std::fs::read_to_string(&config).unwrap();
    for (from, to, cause) in [
        ("\"llama\"", "\"gpt2\"", "model_type is \"gpt2\""),
        (
            "\"vocab_size\": 3",
            "\"vocab_size\": 4",
            "`model.embed_tokens.weight` has the shape [3, 2]",
        ),
        ("\"vocab_size\": 3", "\"vocab_size\": \"3\"", "vocab_size: invalid type"),
        ("\"num_attention_heads\": 1", "\"num_attention_heads\": 0", "num_attention_heads is 0"),
        ("}", "", "config.json is malformed"),
    ] {
        std::fs::write(&config, good.replace(from, to)).unwrap();
        assert_refused(generate("a"), cause);
    }
    std::fs::remove_file(config).unwrap();
    assert_refused(generate("a"), "has no config.json");
    assert_refused(
        run("generate", &["--model", "./no/such/folder", "--device", "flex"]),
        "neither a folder nor",
    );
    assert_refused(run("generate", &["--repetition-penalty", "0"]), "invalid repetition_penalty");
}

/// One layer whose only non-zero weights are in FP8. They turn "a" into "b", so that "a" ends at once.
#[test]
fn generate_opens_an_fp8_checkpoint() {
    let folder = tiny_model();
    let config = folder.path().join("config.json");
    let layered = std::fs::read_to_string(&config).unwrap().replace("layers\": 0", "layers\": 1");
    std::fs::write(&config, layered).unwrap();
    let file = folder.path().join("model.safetensors");
    let stored = std::fs::read(&file).unwrap();

    let generate = |scale: Option<f32>| {
        let mut tensors = safetensors::SafeTensors::deserialize(&stored).unwrap().tensors();
        let mut add = |name: String, dtype, shape: &[usize], bytes| {
            let view = TensorView::new(dtype, shape.to_vec(), bytes).unwrap();
            tensors.push((format!("model.layers.0.{name}"), view));
        };
        for norm in ["input", "post_attention"] {
            add(
                format!("{norm}_layernorm.weight"),
                Dtype::F32,
                &[2],
                bytemuck::cast_slice(&[1f32; 2]),
            );
        }
        for module in PROJECTIONS {
            let codes: &[u8] =
                if module.ends_with(['v', 'o']) { &[0, 0, 0x38, 0x38] } else { &[0; 4] };
            add(format!("{module}_proj.weight"), Dtype::F8_E4M3, &[2, 2], codes);
            if let Some(scale) = &scale {
                add(
                    format!("{module}_proj.weight_scale_inv"),
                    Dtype::F32,
                    &[1, 1],
                    bytemuck::bytes_of(scale),
                );
            }
        }
        safetensors::serialize_to_file(tensors, None, &file).unwrap();
        run(
            "generate",
            &["--model", folder.path().to_str().unwrap(), "--device", "flex", "--prompt", "a"],
        )
    };
    assert_eq!(stdout(generate(Some(1e-3))), "b\n");
    assert_eq!(stdout(generate(Some(9.0))), "\n");
    assert_refused(generate(None), "q_proj.weight_scale_inv");
}

#[test]
fn a_batch_ends_each_answer_in_its_own_time() {
    let folder = tiny_model();
    let generate = |device, max_tokens| {
        let mut flags = vec!["--model", folder.path().to_str().unwrap(), "--device", device];
        flags.extend([
            "--max-tokens",
            max_tokens,
            "--prompt",
            "a",
            "--prompt",
            "b",
            "--prompt",
            "b a",
        ]);
        stdout(run("generate", &flags))
    };
    for device in ["flex", "wgpu"] {
        assert_eq!(generate(device, "9"), "b\n\n\n\nb\n");
    }
    assert_eq!(generate("flex", "0"), "\n".repeat(5));
}

#[test]
fn a_draft_model_saves_steps_or_is_refused() {
    let (folder, other) = (tiny_model(), tiny_model());
    let generate = |flags: &[&str]| {
        let own = ["--model", folder.path().to_str().unwrap(), "--device", "flex", "--prompt", "a"];
        run("generate", &[&own, flags].concat())
    };
    let draft = ["--draft", other.path().to_str().unwrap()];
    let output = generate(&draft);
    assert!(String::from_utf8_lossy(&output.stderr).contains("2 tokens in 1 step,"));
    assert_eq!(stdout(output), "b\n");
    assert_eq!(stdout(generate(&["--lookup", "--drafts", "15", "--batch-invariant"])), "b\n");
    assert!(!generate(&["--lookup", "--drafts", "16"]).status.success());

    let config = other.path().join("config.json");
    let wider =
        std::fs::read_to_string(&config).unwrap().replace("\"vocab_size\": 3", "\"vocab_size\": 4");
    std::fs::write(config, wider).unwrap();
    assert_refused(
        generate(&draft),
        "the draft model has a vocabulary of 4, and the model one of 3",
    );
}
