mod prompts;
mod rows;
mod speculation;
mod stock_layer;
pub mod toy;

use crate::support::*;
use burn::tensor::{DType, Device};
use burn_fused_models::{LoadOptions, Model, ModelConfig, PAGE_SIZE};
use burn_fused_ops::*;
use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Matmul;
        replayed_steps_give_the_eager_tokens,
        steps_agree_with_prefill,
        masks_and_pages_change_between_steps,
        a_sequence_survives_a_new_cache_and_a_new_thread,
        bad_input_is_named_and_changes_nothing,
        a_model_that_does_not_fit_is_an_error,
        a_cache_replaced_on_another_thread_keeps_its_sequence,
    );
    tests!(suite, Needs::Graphs; a_launch_like_one_in_a_graph_is_right_before_its_replay);
    tests!(suite, Needs::ServerGpu; replayed_fp8_steps_give_the_eager_tokens, memory_stays_flat);
    prompts::register(suite);
    rows::register(suite);
    speculation::register(suite);
    stock_layer::register(suite);
}

const VOCAB: usize = 320;
const ROWS: usize = 3;
const PAGES: usize = 16;

pub fn model(dtype: DType, fp8: bool, device: &Device) -> Model {
    let json = serde_json::json!({"model_type": "llama", "vocab_size": VOCAB, "hidden_size": 64,
        "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": PAGES * PAGE_SIZE});
    device.seed(1);
    let options = LoadOptions::default().with_dtype(dtype).with_fp8(fp8);
    Model::init(ModelConfig::parse(&json).unwrap(), &options, device).unwrap()
}

pub fn config() -> DecoderConfig {
    let sampler = SamplerConfig::new(VOCAB, ROWS).with_logprobs(LogprobSource::Unmodified);
    DecoderConfig::new(sampler, [PAGES, PAGE_SIZE]).with_grammars(true)
}

pub fn decoder(model: &Model, config: impl Into<DecoderSetup>) -> Decoder<Model> {
    let caches = model.caches([ROWS * PAGES; 2]).unwrap();
    Decoder::new(model.clone(), caches, config, &model.embedding.val().device()).unwrap()
}

/// The rows' pages are interleaved, and run backwards.
fn pages(row: usize) -> Vec<u32> {
    (0..PAGES).rev().map(|page| (page * ROWS + row) as u32).collect()
}

pub fn start(decoder: &mut Decoder<Model>, row: usize, prompt: &[u32], request: Request) {
    let prompt = Prompt::new(prompt.to_vec()).with_pages(pages(row));
    decoder.submit(row, &prompt.with_request(request)).unwrap();
}

pub fn lively(seed: u64) -> Request {
    let request =
        Request::default().with_seed(seed).with_temperature(0.3).with_top_k(40).with_top_p(0.9);
    request.with_repetition_penalty(1.3).with_frequency_penalty(0.2).with_presence_penalty(0.1)
}

pub fn tokens(decoder: &mut Decoder<impl DecodeModel>, row: usize, steps: usize) -> Vec<u32> {
    let step = |_| match decoder.step().unwrap()[row] {
        Next::Token(token) => token,
        other => panic!("{other:?}"),
    };
    (0..steps).map(step).collect()
}

fn assert_replay_is_eager(model: &Model, device: &Device) {
    let steps = if is_gpu(device) { 200 } else { 40 };
    let [replayed, eager] = [false, true].map(|eager| {
        let mut decoder = decoder(model, config().with_eager(eager));
        let has_graphs = hardware(device).is_some();
        assert_eq!(decoder.is_graph(), has_graphs && !eager);
        start(&mut decoder, 0, &[5, 6, 7], lively(1));
        start(&mut decoder, 2, &[9], lively(2));
        let step = |step| {
            if step == steps / 2 {
                start(&mut decoder, 0, &[1, 2, 3], lively(3).with_temperature(1.0));
                start(&mut decoder, 1, &[9], lively(2));
            } else if step == steps - 2 {
                decoder.stop(2).unwrap();
            }
            decoder.step().unwrap()
        };
        ((0..steps).map(step).collect::<Vec<_>>(), decoder.history(0).unwrap())
    });
    assert_eq!(replayed, eager);

    let (rows, history) = replayed;
    let column = |row: usize| rows.iter().map(move |step| step[row]);
    assert!(column(1).skip(steps / 2).eq(column(2).take(steps / 2)), "one request, in two rows");
    assert_eq!(
        (rows[0][1], rows[steps - 1][2], history.step),
        (Next::Idle, Next::Idle, steps as u32 / 2)
    );
    assert!(column(0).filter(|&next| next != rows[0][0]).count() > steps / 2);
}

fn replayed_steps_give_the_eager_tokens(device: &Device) {
    assert_replay_is_eager(&model(DType::F32, false, device), device);
}

fn replayed_fp8_steps_give_the_eager_tokens(device: &Device) {
    assert_replay_is_eager(&model(DType::BF16, true, device), device);
}

/// Scoring does its own counting of positions and slots.
fn steps_agree_with_prefill(device: &Device) {
    let model = model(DType::F32, false, device);
    let mut decoder = decoder(&model, config());
    let (mut text, mut logprobs) = (vec![5, 6, 7], Vec::new());
    start(&mut decoder, 1, &text, lively(1));
    for _ in 0..20 {
        text.extend(tokens(&mut decoder, 1, 1));
        logprobs.push(decoder.logprobs().unwrap().token);
    }
    let logits = read(model.score(&text).unwrap().next().unwrap());
    for ((row, &token), got) in logits[2..].iter().zip(&text[3..]).zip(logprobs) {
        let want = row[token as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        // Burn may multiply f32 as tf32, which keeps 10 bits.
        assert!((read(got)[0][1] - want).abs() < 0.02, "token {token} has not {want}");
    }
}

fn masks_and_pages_change_between_steps(device: &Device) {
    let model = model(DType::F32, false, device);
    let mut decoder = decoder(&model, config());
    start(&mut decoder, 0, &[5], lively(1));
    let want = tokens(&mut decoder, 0, 20);

    start(&mut decoder, 0, &[5], lively(1));
    decoder.set_pages(0, &pages(0)[..1]).unwrap();
    let mut got = tokens(&mut decoder, 0, PAGE_SIZE);
    assert_eq!(decoder.step().unwrap()[0], Next::OutOfPages);
    decoder.set_pages(0, &pages(0)[..2]).unwrap();
    got.extend(tokens(&mut decoder, 0, 4));
    assert_eq!(got, want);

    start(&mut decoder, 1, &[5], lively(1));
    let mut mask = [0; VOCAB / 32];
    mask[9] = 1 << 3;
    decoder.set_grammar(0, Some(&mask)).unwrap();
    assert_eq!(decoder.step().unwrap(), [Next::Token(291), Next::Token(want[0]), Next::Idle]);
    decoder.set_grammar(0, Some(&[0; VOCAB / 32])).unwrap();
    assert_eq!(decoder.step().unwrap(), [Next::Flagged, Next::Token(want[1]), Next::Idle]);
    assert_eq!(decoder.step().unwrap(), [Next::Idle, Next::Token(want[2]), Next::Idle]);
    start(&mut decoder, 0, &[5], lively(1));
    assert_eq!(tokens(&mut decoder, 0, 2), want[..2]);
}

fn a_sequence_survives_a_new_cache_and_a_new_thread(device: &Device) {
    let model = model(DType::F32, false, device);
    let mut decoder = decoder(&model, config());
    start(&mut decoder, 0, &[5, 6, 7], lively(1));
    let want = tokens(&mut decoder, 0, 12);

    start(&mut decoder, 0, &[5, 6, 7], lively(1));
    let mut got = tokens(&mut decoder, 0, 4);
    let (was_graph, cache) = (decoder.is_graph(), &mut decoder.parts().1[1]);
    let slots = i32s(&(0..(ROWS * PAGES * PAGE_SIZE) as i32).collect::<Vec<_>>(), device);
    let (keys, values) = cache.gather(slots.clone());
    *cache = KvCache::new(cache.config(), device).unwrap();
    cache.write(keys, values, slots);
    got.extend(tokens(&mut decoder, 0, 4));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            start(&mut decoder, 1, &[5, 6, 7], lively(1));
            got.extend(tokens(&mut decoder, 0, 4));
        });
    });
    assert_eq!(tokens(&mut decoder, 1, 4), want[4..8]);
    assert_eq!((got, decoder.is_graph()), (want, was_graph));
}

fn bad_input_is_named_and_changes_nothing(device: &Device) {
    let model = model(DType::F32, false, device);
    let mut decoder = decoder(&model, config());
    start(&mut decoder, 0, &[5], lively(1));
    let want = tokens(&mut decoder, 0, 3);
    start(&mut decoder, 0, &[5], lively(1));

    let sequence = |token, position, pages: &[u32]| Sequence::new(token, position, pages.to_vec());
    let made = |config| {
        Decoder::new(model.clone(), model.caches([1; 2]).unwrap(), config, device).map(drop)
    };
    for (outcome, cause) in [
        (decoder.start(3, &sequence(0, 0, &[0])), "invalid row"),
        (decoder.start(0, &sequence(320, 0, &[0])), "invalid token"),
        (decoder.start(0, &sequence(0, 16, &[0])), "invalid position"),
        (decoder.start(0, &sequence(0, 0, &[48])), "ids below 48"),
        (decoder.start(0, &sequence(0, 0, &[0; 17])), "at most 16"),
        (
            decoder.start(0, &sequence(0, 0, &[0]).with_request(lively(0).with_top_p(-1.0))),
            "invalid top_p",
        ),
        (decoder.set_pages(1, &[0]), "one with a sequence"),
        (decoder.set_grammar(0, Some(&[0])), "10 words"),
        (decoder.stop(3), "invalid row"),
        (made(DecoderConfig::new(config().sampler, [0, 16])), "invalid max_pages"),
        (made(DecoderConfig::new(config().sampler, [4, 8])), "8 in every cache"),
    ] {
        assert_error(outcome, cause);
    }
    assert_eq!(tokens(&mut decoder, 0, 3), want);
}

fn a_model_that_does_not_fit_is_an_error(device: &Device) {
    let model = model(DType::F32, false, device);
    let made = |config: DecoderConfig, heads: [usize; 2], dtype: DType| {
        let cache =
            || KvCache::new(KvCacheConfig::new([1, PAGE_SIZE], heads, dtype), device).unwrap();
        Decoder::new(model.clone(), vec![cache(), cache()], config, device)
    };
    let wider = DecoderConfig::new(SamplerConfig::new(VOCAB + 1, ROWS), [PAGES, PAGE_SIZE]);
    for eager in [false, true] {
        assert_error(made(wider.with_eager(eager), [2, 16], DType::F32), "logits, 320, found 321");
        let config = config().with_eager(eager);
        assert_error(made(config, [2, 32], DType::F32), "([2, 32], F32), found ([2, 16], F32)");
        assert_error(made(config, [2, 16], DType::F16), "([2, 16], F16), found ([2, 16], F32)");
    }
    assert_eq!(made(config(), [2, 16], DType::F32).unwrap().step().unwrap(), [Next::Idle; ROWS]);
}

fn a_cache_replaced_on_another_thread_keeps_its_sequence(device: &Device) {
    let mut decoder = decoder(&model(DType::F32, false, device), config());
    start(&mut decoder, 0, &[5], lively(1));
    let want = tokens(&mut decoder, 0, 6);
    let got = std::thread::scope(|scope| {
        let elsewhere = scope.spawn(|| {
            let cache = &mut decoder.parts().1[0];
            *cache = KvCache::new(cache.config(), device).unwrap();
            start(&mut decoder, 0, &[5], lively(1));
            tokens(&mut decoder, 0, 3)
        });
        elsewhere.join().unwrap()
    });
    assert_eq!([got, tokens(&mut decoder, 0, 3)].concat(), want);

    let cache = &mut decoder.parts().1[0];
    *cache = KvCache::new(KvCacheConfig::new([1, PAGE_SIZE], [2, 16], DType::F32), device).unwrap();
    assert_error(decoder.step(), "ids below 1");
}

/// Each run of this step has a new epsilon, so the run that is recorded needs metadata that none before it did.
/// By chance the same happens when a tensor is dropped too late to be written in place.
fn a_launch_like_one_in_a_graph_is_right_before_its_replay(device: &Device) {
    let ones = f32s(&[[1.0; 4]], device);
    let norm =
        move |epsilon: u32| rms_norm(ones.clone(), ones.clone().squeeze_dim(0), epsilon as f32);
    let (mut model, runs) = (toy::Falling::new(32, device), Arc::new(AtomicU32::new(0)));
    model.hook = Box::new({
        let (norm, runs) = (norm.clone(), runs.clone());
        move |logits| logits + norm(runs.fetch_add(1, Ordering::Relaxed)).narrow(1, 0, 1)
    });
    let mut decoder = model.decoder();
    for epsilon in 0..runs.load(Ordering::Relaxed) {
        let want = (1.0 + epsilon as f32).sqrt().recip();
        let got = read(norm(epsilon)).remove(0);
        assert!(got.iter().all(|got| (got - want).abs() < 1e-6), "{got:?} at {epsilon}");
    }
    for rows in 1..=toy::ROWS {
        decoder.start(rows - 1, &toy::counting(rows - 1)).unwrap();
        assert_eq!(tokens(&mut decoder, rows - 1, 2), [0, 1]);
    }
}

fn memory_stays_flat(device: &Device) {
    let mut decoder = decoder(&model(DType::BF16, true, device), config());
    let mut run = |requests: u64| {
        for seed in 0..requests {
            start(&mut decoder, 0, &[5, 6, 7], lively(seed));
            for _ in 0..200 {
                decoder.set_grammar(0, None).unwrap();
                tokens(&mut decoder, 0, 1);
            }
        }
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        let usage = device.memory_pool_usage().unwrap();
        (
            [usage.bytes_in_use, usage.bytes_reserved],
            resident.trim_end_matches("kB").trim().parse::<u64>().unwrap(),
        )
    };
    let ((device_before, host_before), (device_after, host_after)) = (run(10), run(50));
    assert_eq!(device_after, device_before);
    // The allocator's own noise. A leak of over 200 bytes a step is more.
    assert!(host_after < host_before + 2000, "{host_before} kB grew to {host_after}");
}
