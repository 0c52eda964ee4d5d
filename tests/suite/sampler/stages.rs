//! Every stage against the reference: the distribution, the token and the logprobs.

use super::*;
use burn_fused_ops::{Batch, LogprobSource};
use rand::SeedableRng;

const TOP_N: usize = 5;

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype(
        "sampler::stages::filters_match_the_reference",
        filters_match_the_reference,
    );
    tests!(suite, Needs::Nothing;
        model_vocabularies_match_the_reference,
        all_stages_match_the_reference,
        the_host_sampler_matches_the_reference,
    );
    tests!(suite, Needs::Gpu; large_batches_match_the_reference);
}

/// One step of `config.slots` rows that repeat `rows` and `requests`.
fn check(
    device: &Device,
    config: SamplerConfig,
    rows: &[Vec<f32>],
    requests: &[Request],
    dtype: DType,
    grammar: Option<&[Vec<u32>]>,
) {
    let (slots, requests) = (config.slots, cycled(requests, rows.len()));
    let mut sampler = sampler_with(config, &cycled(&requests, slots), device);
    let mut batch = Batch::from(tensor(&cycled(rows, slots), dtype, device));
    batch.grammar = grammar.map(|words| grammar_tensor(&cycled(words, slots), device));
    let first_rows = |values: Tensor<2>| read(values.narrow(0, 0, rows.len()));
    let logprobs = first_rows(sampler.log_probabilities(batch.clone()).values);
    let probabilities = first_rows(sampler.probabilities(batch.clone()).values);
    let sampled = sampler.sample(batch);
    let (tokens, flagged) = (read_ints(sampled.tokens), read_ints(sampled.flagged));
    assert_eq!(tokens, cycled(&tokens[..rows.len()], slots));
    let report = sampled.logprobs.map(HostLogprobs::read);
    assert_eq!(report.is_some(), config.logprobs.is_some());

    for (index, (row, request)) in rows.iter().zip(&requests).enumerate() {
        let context = format!("{slots}x{} {dtype:?}, row {index}, {request:?}", row.len());
        let history = History::default().with_prompt(request.prompt.clone());
        let selection = reference(row, request, &history, grammar.map(|words| &words[index][..]));
        assert_eq!(flagged[index], i32::from(selection.is_none()), "{context}");
        let Some(selection) = selection else { continue };

        let want = assert_distribution(&logprobs[index], &selection, &context);
        let shares: Vec<f64> = want.iter().map(|logprob| logprob.exp()).collect();
        assert_probabilities(&probabilities[index], &shares, DType::F32, &context);
        let token = tokens[index] as usize;
        assert!(probabilities[index][token] > 0.0, "{context}: drew {token}");

        let Some(report) = &report else { continue };
        if config.logprobs == Some(LogprobSource::Unmodified) {
            report.assert_unmodified(index, token, row, &context);
        } else {
            let best = &selection.ranking[..kept(&logprobs[index]).len()];
            report.assert_row(index, token, &want, best, &context);
        }
    }
}

fn filters_match_the_reference(device: &Device, dtype: DType) {
    for (slots, vocab) in [(11, 1), (512, 37), (77, 2500)] {
        let rows = assorted_rows(slots.min(77), vocab, dtype, 1);
        check(device, SamplerConfig::new(vocab, slots), &rows, &assorted_requests(), dtype, None);
    }
}

fn model_vocabularies_match_the_reference(device: &Device) {
    for (turn, vocab) in MODEL_VOCABS.into_iter().enumerate() {
        let rows = assorted_rows(4, vocab, DType::F32, 2);
        check(
            device,
            SamplerConfig::new(vocab, 4),
            &rows,
            &assorted_requests()[turn * 2..],
            DType::F32,
            None,
        );
    }
}

fn check_all_stages(device: &Device, config: SamplerConfig, distinct: usize) {
    let (rng, vocab) = (&mut StdRng::seed_from_u64(3), config.vocab);
    let rows = assorted_rows(distinct, vocab, DType::F16, 3);
    let requests: Vec<_> = cycled(&assorted_requests(), distinct)
        .into_iter()
        .map(|request| with_adjustments(request, vocab, rng))
        .collect();
    let grammar = random_grammar(distinct, vocab, rng);
    for source in [LogprobSource::Unmodified, LogprobSource::Final] {
        let config =
            config.with_history(16).with_bias_entries(4).with_logprobs(source).with_top_n(TOP_N);
        check(device, config, &rows, &requests, DType::F32, Some(&grammar));
    }
}

fn all_stages_match_the_reference(device: &Device) {
    check_all_stages(device, SamplerConfig::new(1031, 77), 77);
    check_all_stages(device, SamplerConfig::new(50_257, 11), 11);
}

fn the_host_sampler_matches_the_reference(device: &Device) {
    check_all_stages(device, SamplerConfig::new(1031, 77).with_on_host(true), 77);
}

fn large_batches_match_the_reference(device: &Device) {
    check_all_stages(device, SamplerConfig::new(151_936, 512), 33);
    let rows = assorted_rows(33, 262_144, DType::F32, 4);
    check(device, SamplerConfig::new(262_144, 512), &rows, &assorted_requests(), DType::F32, None);
}
