//! One request alone, and among others that come and go, must have the same logits bit for bit.

use super::*;
use burn_fused_ops::{
    Decoder, DecoderConfig, LogprobSource, Prompt, Request, SamplerConfig, WarmUpOptions,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

const VOCAB: usize = 67;
/// Past the length at which decode attention splits a sequence.
const PROMPT: usize = 270;

pub fn register(suite: &mut Suite) {
    type Make = fn(&Device) -> Model;
    let cases: [(&str, Make); 5] = [
        ("dense", |device| random(json!({"model_type": "llama"}), device)),
        ("windowed", |device| {
            random(json!({"model_type": "mistral", "sliding_window": 50}), device)
        }),
        ("experts", |device| stored("qwen3-moe", false, device)),
        ("latent", |device| stored("deepseek-v3", false, device)),
        ("latent_fp8", |device| stored("deepseek-v3", true, device)),
    ];
    tests!(suite, Needs::Nothing; fixed_plans_agree_with_the_usual_ones);
    for (name, model) in cases {
        let test = move |device: &Device| {
            a_request_has_the_same_logits_in_any_batch(&model(device), device)
        };
        suite.add(
            format!("models::invariance::a_request_has_the_same_logits_in_any_batch::{name}"),
            Needs::Nothing,
            test,
        );
    }
}

fn has_tensor_cores(device: &Device) -> bool {
    hardware(device).is_some_and(|own| own.tensor_cores.mma.is_some())
}

/// Tensor cores take only 16 bits. Elsewhere f32 shows every change of order.
fn options(fp8: bool, device: &Device) -> LoadOptions {
    in_f32()
        .with_dtype(if has_tensor_cores(device) { DType::F16 } else { DType::F32 })
        .with_fp8(fp8)
}

fn random(mut config: Value, device: &Device) -> Model {
    let sizes = json!({"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512});
    config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    device.seed(1);
    Model::init(ModelConfig::parse(&config).unwrap(), &options(false, device), device).unwrap()
}

fn stored(name: &str, fp8: bool, device: &Device) -> Model {
    let longer = edited(name, |config| config["max_position_embeddings"] = json!(512));
    load(longer.path(), options(fp8, device), device).unwrap()
}

/// The bits of every token's logprob, at each of the request's steps.
fn logprobs(
    model: &Model,
    config: DecoderConfig,
    steps: usize,
    device: &Device,
) -> Vec<Vec<(i32, u32)>> {
    let (rows, vocab, rng) =
        (config.sampler.slots, model.config.vocab, &mut StdRng::seed_from_u64(0));
    let caches = model.caches([rows * 8 + 32; 2]).unwrap();
    let untuned = WarmUpOptions::default().with_tuning(Tuning::CacheOnly);
    let mut decoder =
        Decoder::with_warm_up(model.clone(), caches, config, &untuned, device, |_| {}).unwrap();
    let mut tokens =
        |len: usize| Vec::from_iter((0..len).map(|_| rng.random_range(0..vocab as u32)));
    let (own, row, mut found) = (tokens(PROMPT), rows * 2 / 3, Vec::new());
    let request = |seed: usize| Request::default().with_seed(seed as u64);

    for step in 0.. {
        // The others fill the batch and then leave it, over and over. Some share the request's prefix.
        let wanted = rows.min(1 << [6, 5, 3, 2, 0, 0, 1, 4][step * 16 / steps.max(16) % 8]) - 1;
        for (number, other) in (0..rows).filter(|&other| other != row).enumerate() {
            if number >= wanted || decoder.position(other) > Some(70) {
                decoder.stop(other).unwrap();
            } else if decoder.position(other).is_none() {
                let prompt =
                    if number % 16 == 0 { own[..40].to_vec() } else { tokens(1 + number % 4) };
                decoder.submit(other, &Prompt::new(prompt).with_request(request(number))).unwrap();
            }
        }
        if step == 1 {
            decoder.submit(row, &Prompt::new(own.clone()).with_request(request(99))).unwrap();
        }
        if !decoder.step().unwrap()[row].tokens().is_empty() {
            let all = decoder.logprobs().unwrap();
            let (ids, values) =
                (read_ints(all.top_tokens.narrow(0, row, 1)), read(all.top.narrow(0, row, 1)));
            found.push(ids.into_iter().zip(bits(&values)).collect());
        }
        if found.len() == steps {
            break;
        }
        assert!(step < steps + 100, "the request has stalled");
    }
    found
}

fn a_request_has_the_same_logits_in_any_batch(model: &Model, device: &Device) {
    // An emulator, and CubeCL's CPU runtime, would take many minutes.
    let is_slow = has_tensor_cores(device) && !is_gpu(device) || is_cpu_runtime(device);
    let (rows, steps) = if is_slow { (9, 12) } else { (64, 200) };
    let [alone, crowded] = [(1, 30, 2048), (rows, 50, 37)].map(|(rows, pages, chunk)| {
        let config = config(model, rows, pages).with_prefill_tokens(chunk);
        logprobs(model, config.with_batch_invariant(true), steps, device)
    });
    assert_eq!(alone.iter().zip(&crowded).position(|(alone, crowded)| alone != crowded), None);
    assert_ne!(alone[0], alone[1]);
}

/// Two layers round a logit of about 1 some twenty times.
fn fixed_plans_agree_with_the_usual_ones(device: &Device) {
    let model = random(json!({"model_type": "llama"}), device);
    let [fixed, usual] = [true, false].map(|is_fixed| {
        let mut first =
            logprobs(&model, config(&model, 1, 30).with_batch_invariant(is_fixed), 1, device)
                .remove(0);
        first.sort_unstable();
        first.into_iter().map(|(_, bits)| f32::from_bits(bits))
    });
    let rounding = if model.dtype() == DType::F16 {
        burn::tensor::f16::EPSILON.to_f32()
    } else {
        f32::EPSILON
    };
    let error = fixed.zip(usual).map(|(fixed, usual)| (fixed - usual).abs()).fold(0.0, f32::max);
    assert!(error <= 20.0 * rounding, "{error}");
}

fn config(model: &Model, rows: usize, pages: usize) -> DecoderConfig {
    let sampler =
        SamplerConfig::new(model.config.vocab, rows).with_logprobs(LogprobSource::Unmodified);
    DecoderConfig::new(sampler.with_top_n(model.config.vocab), [pages, PAGE_SIZE])
}
