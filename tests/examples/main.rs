//! The examples, run as a user runs them. `cargo test` builds them first.

use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};
use std::{
    path::{Path, PathBuf},
    process::{Command, Output},
};
use tempfile::TempDir;

fn run(example: &str, arguments: &[&str]) -> Output {
    let program = std::env::current_exe().unwrap().with_file_name("../examples").join(example);
    // Mesa complains on stderr when it has no runtime folder.
    Command::new(program)
        .args(arguments)
        .env("XDG_RUNTIME_DIR", std::env::temp_dir())
        .output()
        .unwrap()
}

fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(output: Output, cause: &str) {
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (output.status.code(), output.stdout.len(), stderr.lines().count()),
        (Some(1), 0, 1),
        "{stderr}"
    );
    assert!(stderr.contains(cause), "{stderr} lacks {cause:?}");
}

fn write_tensors(path: &Path, tensors: &[(String, Vec<usize>, Vec<f32>)]) -> PathBuf {
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
    path.to_owned()
}

#[test]
fn sample_prints_a_line_for_each_row() {
    let folder = TempDir::new().unwrap();
    let rows = vec![1.0, 300.0, 0.0, 2.0, 0.0, f32::NAN, 0.0, 0.0];
    let file = write_tensors(&folder.path().join("a"), &[("logits".into(), vec![2, 1, 4], rows)]);
    for device in ["flex", "wgpu"] {
        let lines =
            stdout(run("sample", &[file.to_str().unwrap(), "--device", device, "--top-k", "2"]));
        let lines: Vec<Value> =
            lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(
            lines,
            [
                json!({"token": 1, "kept": [1, 3], "flagged": false}),
                json!({"token": 0, "kept": [], "flagged": true})
            ]
        );
    }
}

#[test]
fn sample_names_what_is_wrong() {
    let folder = TempDir::new().unwrap();
    let file =
        write_tensors(&folder.path().join("a"), &[("scores".into(), vec![2], vec![1.0, 2.0])]);
    let path = file.to_str().unwrap();
    assert_refused(run("sample", &[path]), "no tensor `logits`");
    assert_refused(run("sample", &[path, "--temperature", "-1"]), "invalid temperature");
    assert_refused(run("sample", &[path, "--top-p", "-0.5"]), "invalid top_p");
    assert_refused(run("sample", &["no-such-file"]), "cannot read no-such-file");
    let bytes = std::fs::read(&file).unwrap();
    std::fs::write(&file, &bytes[..bytes.len() - 1]).unwrap();
    assert_refused(run("sample", &[path]), "not a whole safetensors file");
}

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
        ("\"num_attention_heads\": 1", "\"num_attention_heads\": 0", "0 attention heads"),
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

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn generate_matches_transformers() {
    let expected: Value = serde_json::from_str(include_str!("data/smollm2-expected.json")).unwrap();
    for device in ["flex", "wgpu"] {
        for case in expected["greedy_16_tokens"].as_array().unwrap() {
            let prompt = case["prompt"].as_str().unwrap();
            let text = stdout(run(
                "generate",
                &[
                    "--device",
                    device,
                    "--temperature",
                    "0",
                    "--max-tokens",
                    "16",
                    "--prompt",
                    prompt,
                ],
            ));
            assert_eq!(text.strip_suffix('\n'), case["text"].as_str(), "on {device}");
        }
    }
}
