use super::draw::*;
use crate::{mask, sampler::*, support::*};
use burn::tensor::{DType, Device};
use burn_fused_ops::*;
use fused_ops_reference::{self as reference, inputs::Logits};
use rand::{RngExt, seq::IndexedRandom};

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; softmax_holds, the_mask_holds, the_sampler_holds,
        unmodified_logprobs_hold,         ten_times_the_largest_vocabulary_holds);
}

fn softmax_holds(device: &Device) {
    for_each_draw(device, |draw| {
        let shape = draw.shape(40_000);
        let (rows, logits) = draw.tensor(shape);
        let temperatures: Vec<f32> =
            rows.iter().map(|_| *[0.0, 0.05, 1.0, 7.0].choose(&mut draw.rng).unwrap()).collect();
        let plan = draw.plan(Plan::for_softmax([rows.len(), shape[2]], device));
        let options = SoftmaxOptions::default().with_plan(plan).with_f32_output(draw.rng.random());
        let output =
            softmax_with(logits, &Temperature::new(&temperatures, device).unwrap(), options);
        let dtype = output.dtype();
        for ((got, row), temperature) in read(output).iter().zip(&rows).zip(temperatures) {
            match reference::softmax(row, temperature) {
                Some(want) => assert_probabilities(got, &want, dtype, &draw.context()),
                None => assert!(got.iter().all(|value| value.is_nan()), "{}", draw.context()),
            }
        }
    });
}

fn the_mask_holds(device: &Device) {
    for_each_draw(device, |draw| {
        let shape = draw.shape(20_000);
        let (rows, logits) = draw.tensor(shape);
        let setting = |_| (draw.size(2 * shape[2]) as i32 - 1, draw.rng.random_range(0.0..1.2));
        let settings: Vec<(i32, f32)> = rows.iter().map(setting).collect();
        let plan = draw.plan(Plan::for_sampling([rows.len(), shape[2]], device));
        let output = top_k_top_p(logits, &mask::options(&settings, device).with_plan(plan));
        for ((got, row), setting) in read(output).iter().zip(&rows).zip(settings) {
            match reference::softmax(row, 1.0) {
                Some(_) => mask::assert_masked(got, row, setting, &draw.context()),
                None => assert!(same(got, row), "{}", draw.context()),
            }
        }
    });
}

fn assert_sampled(
    sampler: &mut Sampler,
    batch: Batch,
    rows: &[Vec<f32>],
    requests: &[Request],
    context: &str,
) {
    let logprobs = read(sampler.log_probabilities(batch.clone()).values);
    let sampled = sampler.sample(batch);
    let (tokens, flagged) = (read_ints(sampled.tokens), read_ints(sampled.flagged));
    for (row, request) in requests.iter().enumerate() {
        let selection = reference(&rows[row], request, &History::default(), None);
        assert_eq!(flagged[row] == 1, selection.is_none(), "{context}");
        if let Some(selection) = selection {
            assert_distribution(&logprobs[row], &selection, context);
            assert!(selection.may_draw(tokens[row] as u32), "{context}");
        }
    }
}

fn the_sampler_holds(device: &Device) {
    for_each_draw(device, |draw| {
        let shape = draw.shape(20_000);
        let ((rows, logits), assorted) = (draw.tensor(shape), assorted_requests());
        let requests: Vec<Request> =
            assorted.choose_iter(&mut draw.rng).unwrap().take(rows.len()).cloned().collect();
        let plan = draw.plan(Plan::for_sampling([rows.len(), shape[2]], device));
        let config = SamplerConfig::new(shape[2], rows.len()).with_plan(plan);
        let sampler = &mut sampler_with(config, &requests, device);
        assert_sampled(sampler, logits.into(), &rows, &requests, &draw.context());
    });
}

fn unmodified_logprobs_hold(device: &Device) {
    for_each_draw(device, |draw| {
        let shape @ [.., vocab] = draw.shape(40_000);
        let (rows, logits) = draw.tensor(shape);
        let requests: Vec<Request> = cycled(&assorted_requests(), rows.len())
            .into_iter()
            .map(|request| with_adjustments(request, vocab, &mut draw.rng))
            .collect();
        let plan = draw.plan(Plan::for_sampling([rows.len(), vocab], device));
        let config = SamplerConfig::new(vocab, rows.len()).with_history(16).with_bias_entries(4);
        let config = config.with_plan(plan).with_top_n(draw.size(257) - 1);
        assert_unmodified_step(config, &requests, logits.into(), &rows, &draw.context());
    });
}

fn ten_times_the_largest_vocabulary_holds(device: &Device) {
    let vocab = 10 * MODEL_VOCABS[4];
    let rows = [Logits::Peaked, Logits::Flat].map(|shape| shape.row(vocab, 1));
    let (logits, settings) = (f32s(&rows, device), [(50, 0.95), (0, 0.9)]);
    let shares = read(softmax(logits.clone(), &Temperature::new(&[0.7], device).unwrap()));
    let masked = read(top_k_top_p(logits.clone(), &mask::options(&settings, device)));
    for (index, row) in rows.iter().enumerate() {
        assert_probabilities(
            &shares[index],
            &reference::softmax(row, 0.7).unwrap(),
            DType::F32,
            "softmax",
        );
        mask::assert_masked(&masked[index], row, settings[index], "the mask");
    }
    let requests = &assorted_requests()[..2];
    let sampler = &mut sampler_with(SamplerConfig::new(vocab, 2), requests, device);
    assert_sampled(sampler, logits.into(), &rows, requests, "the sampler");
}
