//! `generate` with its default model: from the folder that `FUSED_OPS_MODEL` names, or else from the hub.

use crate::*;
use serde_json::Value;

fn generate(flags: &[&str]) -> String {
    let mut command = command("generate", flags);
    if let Some(folder) = std::env::var_os("FUSED_OPS_MODEL") {
        command.arg("--model").arg(folder);
    }
    stdout(command.output().unwrap())
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct, which scripts/test.sh downloads"]
fn generate_matches_transformers() {
    let expected: Value =
        serde_json::from_str(include_str!("../data/smollm2-expected.json")).unwrap();
    let cases = expected["greedy_16_tokens"].as_array().unwrap();
    // A software adapter takes minutes over each run, and the FP8 test gives it a prompt alone.
    let alone = cases.chunks(1).map(|case| ("flex", case));
    for (device, batch) in alone.chain([("flex", &cases[..]), ("wgpu", cases)]) {
        let column = |name| batch.iter().map(move |case| case[name].as_str().unwrap());
        let mut flags = vec!["--device", device, "--dtype", "f32", "--max-tokens", "16"];
        flags.extend(column("prompt").flat_map(|prompt| ["--prompt", prompt]));
        let want = column("text").collect::<Vec<_>>().join("\n\n") + "\n";
        assert_eq!(generate(&flags), want, "on {device}");
    }
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct, which scripts/test.sh downloads"]
fn lookup_changes_no_seeded_text() {
    let prompt = "Repeat this: one small step, one small step, one small step.";
    let flags = [
        "--device",
        "flex",
        "--seed",
        "7",
        "--temperature",
        "0.7",
        "--max-tokens",
        "20",
        "--prompt",
        prompt,
    ];
    assert_eq!(generate(&[&flags[..], &["--lookup"]].concat()), generate(&flags));
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct, which scripts/test.sh downloads"]
fn generate_answers_in_fp8() {
    for device in ["flex", "wgpu"] {
        let flags = ["--fp8", "--device", device, "--temperature", "0", "--max-tokens", "7"];
        assert_eq!(generate(&flags), "The capital of France is Paris.\n", "on {device}");
    }
}
