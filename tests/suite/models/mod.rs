//! The tiny checkpoints of `scripts/write_tiny_models.py`, against what transformers made of them.

mod configs;
mod generator;
mod invariance;
mod speculation;

use crate::support::*;
use burn::tensor::{DType, Device, Tensor, activation::log_softmax};
use burn_fused_models::*;
use burn_fused_ops::{Checkpoint, Tuning};
use serde_json::{Value, json};
use std::{fs, path::PathBuf};
use tempfile::TempDir;

const MODELS: [&str; 9] = [
    "llama2",
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma3",
    "gemma3-vision",
    "qwen3-moe",
    "deepseek-v3",
];

pub fn register(suite: &mut Suite) {
    for name in MODELS {
        let test = move |device: &Device| gives_transformers_logits_and_tokens(name, device);
        suite.add(
            format!("models::gives_transformers_logits_and_tokens::{name}"),
            Needs::Nothing,
            test,
        );
    }
    tests!(suite, Needs::Nothing; a_wrong_setting_changes_the_tokens, a_model_quantises_at_load, fp8_checkpoints_give_transformers_logits, latent_attention_is_the_same_in_each_form);
    tests!(suite, Needs::Matmul; one_definition_trains_and_serves);
    configs::register(suite);
    generator::register(suite);
    invariance::register(suite);
    speculation::register(suite);
}

fn folder(name: &str) -> PathBuf {
    // The suite may run on another machine than built it.
    let roots = [PathBuf::from(env!("CARGO_MANIFEST_DIR")), PathBuf::new()];
    roots
        .map(|root| root.join("tests/data/models").join(name))
        .into_iter()
        .find(|path| path.exists())
        .unwrap()
}

/// A copy of a model, with its config edited.
fn edited(name: &str, edit: impl FnOnce(&mut Value)) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(folder(name)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let path = copy.path().join("config.json");
    let mut config = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut config);
    fs::write(path, config.to_string()).unwrap();
    copy
}

fn load(folder: impl Into<PathBuf>, options: LoadOptions, device: &Device) -> Result<Model, Error> {
    Model::load_with(&ModelFiles::open(folder.into())?, &options, device, |_| {})
}

fn in_f32() -> LoadOptions {
    LoadOptions::default().with_dtype(DType::F32)
}

/// Timing plans would take most of a test, and change nothing that it checks.
fn untuned() -> GeneratorOptions {
    let mut options = GeneratorOptions::default().with_prefill_tokens(8);
    options.warm_up = options.warm_up.with_tuning(Tuning::CacheOnly);
    options
}

struct Expectations {
    prompt: Vec<u32>,
    answer: Vec<u32>,
    /// After each token of those two, in f64.
    logits: Vec<f32>,
    stored: Checkpoint,
}

impl Expectations {
    fn of(name: &str) -> Self {
        let stored = Checkpoint::open(folder(name).join("expected.safetensors")).unwrap();
        let floats = |tensor: &str| stored.floats(tensor).unwrap().iter().collect::<Vec<f32>>();
        let [prompt, answer] =
            ["prompt", "answer"].map(|ids| floats(ids).into_iter().map(|id| id as u32).collect());
        Self { prompt, answer, logits: floats("logits"), stored }
    }

    fn text(&self) -> Vec<u32> {
        [&self.prompt[..], &self.answer].concat()
    }

    /// From the largest error of transformers' own run in `dtype`. With 16 bits, ours rounds the same
    /// activations, or fewer. In f32 our functions may each err by a few units where PyTorch's err by one.
    fn bound(&self, dtype: DType) -> f32 {
        let error = self.stored.floats(&format!("error_{}", dtype.name())).unwrap();
        error.iter::<f32>().sum::<f32>() * if dtype == DType::F32 { 8.0 } else { 2.0 }
    }

    /// In 16 bits it leaves out the tokens that are so near a tie that they may go to other experts.
    fn error_of(&self, logits: Tensor<2>) -> f32 {
        let (is_coarse, mut rows) = (logits.dtype() != DType::F32, read(logits));
        if is_coarse && let Ok(ties) = self.stored.floats("near_ties") {
            assert!(ties.shape()[0] < rows.len() / 2);
            for token in ties.iter::<f32>().map(|token| token as usize) {
                let width = rows[token].len();
                rows[token].copy_from_slice(&self.logits[token * width..][..width]);
            }
        }
        let got = rows.concat();
        assert!(got.len() == self.logits.len() && got.iter().all(|logit| logit.is_finite()));
        got.iter().zip(&self.logits).map(|(got, want)| (got - want).abs()).fold(0.0, f32::max)
    }

    fn scores(&self, model: &Model) -> Tensor<2> {
        model.score(&self.text()).unwrap().next().unwrap()
    }
}

fn gives_transformers_logits_and_tokens(name: &str, device: &Device) {
    let (want, stored) =
        (Expectations::of(name), if name == "llama2" { DType::F16 } else { DType::BF16 });
    let own = load(folder(name), LoadOptions::default(), device).unwrap();
    let is_kept =
        device.supports_dtype(stored) && !(stored == DType::BF16 && is_cpu_runtime(device));
    assert_eq!(own.dtype(), if is_kept { stored } else { DType::F32 });
    let wide = load(folder(name), in_f32(), device).unwrap();
    for model in [&own, &wide] {
        let (error, bound) = (want.error_of(want.scores(model)), want.bound(model.dtype()));
        assert!(
            error <= bound,
            "in {:?} a logit is off by {error}, and may be by {bound}",
            model.dtype()
        );
    }
    let mut generator = Generator::with_options(wide, &untuned(), |_| {}).unwrap();
    assert_eq!(generator.is_graph(), hardware(device).is_some() && !is_cpu_runtime(device));
    assert_eq!(generator.generate(&want.prompt, want.answer.len()).unwrap(), want.answer);
}

fn is_cpu_runtime(device: &Device) -> bool {
    client(device).is_some_and(|client| client.properties().hardware.num_cpu_cores.is_some())
}

/// So the checkpoints would show such a fault. This is about them, and so runs on Flex.
fn a_wrong_setting_changes_the_tokens(_: &Device) {
    for (name, key, value) in [
        ("llama2", "/rope_parameters/rope_theta", json!(500_000)),
        ("llama3", "/rope_parameters/rope_theta", json!(10_000)),
        ("llama3", "/rope_parameters/rope_type", json!("default")),
        ("mistral", "/sliding_window", json!(6)),
        ("qwen2", "/sliding_window", json!(8)),
        ("qwen2", "/max_window_layers", json!(0)),
        ("qwen2", "/rope_scaling/rope_type", json!("linear")),
        ("qwen3", "/rope_parameters/rope_theta", json!(1_000_000)),
        ("gemma3", "/query_pre_attn_scalar", json!(128)),
        ("gemma3", "/sliding_window", json!(8)),
        ("gemma3", "/rope_parameters/sliding_attention/rope_theta", json!(10_000)),
        ("gemma3-vision", "/text_config/rope_scaling/factor", json!(1)),
        ("gemma3-vision", "/text_config/query_pre_attn_scalar", json!(10)),
        ("qwen3-moe", "/norm_topk_prob", json!(false)),
        ("qwen3-moe", "/num_experts_per_tok", json!(2)),
        ("deepseek-v3", "/topk_group", json!(3)),
        ("deepseek-v3", "/routed_scaling_factor", json!(1)),
        ("deepseek-v3", "/rope_interleave", json!(false)),
        ("deepseek-v3", "/rope_parameters/mscale_all_dim", json!(2)),
    ] {
        let (want, wrong) = (
            Expectations::of(name),
            edited(name, |config| *config.pointer_mut(key).unwrap() = value),
        );
        let mut generator =
            Generator::new(load(wrong.path(), in_f32(), &Device::flex()).unwrap()).unwrap();
        assert_ne!(
            generator.generate(&want.prompt, want.answer.len()).unwrap(),
            want.answer,
            "{name}, {key}"
        );
    }
}

/// FP8 keeps 4 bits of bf16's 8, so its bound is 16 times that one's. That is loose, so the logits must
/// also correlate with the true ones.
fn a_model_quantises_at_load(device: &Device) {
    for name in ["llama3", "gemma3"] {
        let (want, model) =
            (Expectations::of(name), load(folder(name), in_f32().with_fp8(true), device).unwrap());
        let logits = want.scores(&model);
        assert!(model.is_fp8() && want.error_of(logits.clone()) <= 16.0 * want.bound(DType::BF16));
        let cosine = cosine(&read(logits).concat(), &want.logits);
        assert!(cosine > 0.98, "{name}: {cosine}");
    }
}

fn cosine(left: &[f32], right: &[f32]) -> f32 {
    let dot = |left: &[f32], right: &[f32]| left.iter().zip(right).map(|(a, b)| a * b).sum::<f32>();
    dot(left, right) / (dot(left, left) * dot(right, right)).sqrt()
}

/// Transformers ran these with their weights widened. Our activations are FP8 too, which sends a few tokens
/// to other experts, so it is the median token whose logits must correlate.
fn fp8_checkpoints_give_transformers_logits(device: &Device) {
    for name in ["qwen3-moe-fp8", "deepseek-v3-fp8", "qwen3-moe", "deepseek-v3"] {
        let (want, options) = (Expectations::of(name), in_f32().with_fp8(!name.ends_with("fp8")));
        let model = load(folder(name), options, device).unwrap();
        let rows = read(want.scores(&model));
        let mut cosines = Vec::from_iter(
            rows.iter().zip(want.logits.chunks(rows[0].len())).map(|(got, want)| cosine(got, want)),
        );
        cosines.sort_by(f32::total_cmp);
        assert!(model.is_fp8() && cosines[cosines.len() / 2] > 0.98, "{name}: {cosines:?}");
    }
}

/// A chunk of 8 tokens is absorbed, a longer one is expanded and merged with its prefix, and `forward` has no
/// cache.
fn latent_attention_is_the_same_in_each_form(device: &Device) {
    let (want, model) =
        (Expectations::of("deepseek-v3"), load(folder("deepseek-v3"), in_f32(), device).unwrap());
    let text = Vec::from_iter(want.text().into_iter().map(|token| token as i32));
    let uncached = model.forward(i32s(&text.repeat(2), device).reshape([2, text.len()]));
    assert!(want.error_of(uncached.narrow(0, 1, 1).squeeze_dim(0)) <= want.bound(DType::F32));
    let mut generator =
        Generator::with_options(model, &untuned().with_prefill_tokens(10), |_| {}).unwrap();
    assert_eq!(generator.generate(&want.prompt, want.answer.len()).unwrap(), want.answer);
}

fn one_definition_trains_and_serves(device: &Device) {
    let (want, device) = (Expectations::of("gemma3"), &device.clone().autodiff());
    let mut model = load(folder("gemma3"), in_f32(), device).unwrap();
    let text: Vec<i32> = want.text().into_iter().map(|token| token as i32).collect();
    let logits = |model: &Model| model.forward(i32s(&text, device).unsqueeze()).squeeze_dim::<2>(0);
    // Burn may multiply f32 as tf32, which keeps as many bits as f16.
    assert!(want.error_of(logits(&model)) <= want.bound(DType::F16));

    let loss = |model: &Model| -log_softmax(logits(model), 1).narrow(1, 5, 1).mean();
    let (before, gradients) = (loss(&model).into_scalar::<f32>(), loss(&model).backward());
    // The first norm's gradient has come back through every op.
    let gamma = &mut model.blocks[0].attention_norm.gamma;
    let (start, slope) = (gamma.val().without_autodiff(), gamma.grad(&gradients).unwrap());
    let length = slope.clone().square().sum().sqrt().into_scalar::<f32>();
    let [below, above] = [-0.02, 0.02].map(|step| {
        let moved = (start.clone() + slope.clone() * (step / length)).autodiff();
        model.blocks[0].attention_norm.gamma = burn::module::Param::from_tensor(moved);
        loss(&model).into_scalar::<f32>()
    });
    let measured = (above - below) / 0.04;
    assert!(below < before && (measured / length - 1.0).abs() < 0.05, "{measured}, not {length}");

    model.blocks[0].attention_norm.gamma = burn::module::Param::from_tensor(start.autodiff());
    let mut generator = Generator::with_options(model, &untuned(), |_| {}).unwrap();
    assert_eq!(generator.generate(&want.prompt, 6).unwrap(), want.answer[..6]);
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Error>, words: &str) {
    let message = outcome.err().unwrap_or_else(|| panic!("no error, for {words:?}")).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
