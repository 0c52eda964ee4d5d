//! The draws follow the distribution, and depend on their own row alone.

use super::*;
use burn_fused_ops::{Batch, LogprobSource, Plan};
use fused_ops_reference::inputs::Logits;
use rand::SeedableRng;
use std::collections::BTreeSet;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        draws_pass_a_chi_square_test,
        a_token_does_not_depend_on_the_batch,
        a_token_does_not_depend_on_the_plan_or_the_capacities,
        seeds_differ_and_steps_reach_every_token,
        the_extreme_random_bits_draw_a_kept_token,
    );
}

pub fn assert_fits(tokens: &[i32], selection: &Selection, context: &str) {
    let (statistic, limit) = chi_square(tokens, selection, context);
    assert!(statistic < limit, "{context}: chi-square {statistic}, and at most {limit}");
}

/// Pearson's statistic over cells of adjacent ranks, each expecting at least 20 draws, and its limit.
pub fn chi_square(tokens: &[i32], selection: &Selection, context: &str) -> (f64, f64) {
    let logprobs = selection.logprobs(selection.kept);
    let mut counts = vec![0.0; logprobs.len()];
    tokens.iter().for_each(|&token| counts[token as usize] += 1.0);
    let mut cells = vec![(0.0, 0.0)];
    for &token in &selection.ranking[..selection.kept] {
        if cells.last().unwrap().1 >= 20.0 {
            cells.push((0.0, 0.0));
        }
        let (seen, expected) = cells.last_mut().unwrap();
        *seen += counts[token as usize];
        *expected += logprobs[token as usize].exp() * tokens.len() as f64;
    }
    assert_eq!(
        cells.iter().map(|cell| cell.0).sum::<f64>(),
        tokens.len() as f64,
        "{context}: drew a dropped token"
    );
    let (last_seen, last_expected) = cells.pop().unwrap();
    cells[0] = (cells[0].0 + last_seen, cells[0].1 + last_expected);
    let statistic: f64 =
        cells.iter().map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
    // The Wilson-Hilferty quantile at 4.75 deviations, which a right sampler passes but once in 10^6.
    let freedom = (cells.len() - 1) as f64;
    let limit =
        freedom * (1.0 - 2.0 / (9.0 * freedom) + 4.75 * (2.0 / (9.0 * freedom)).sqrt()).powi(3);
    assert!(freedom >= 3.0, "{context}: only {freedom} degrees");
    (statistic, limit)
}

fn draws_pass_a_chi_square_test(device: &Device) {
    let (slots, steps, vocab) = (256, 16, 1100);
    let biased = Request::default().with_logit_bias(vec![(3, 8.0), (700, 7.0), (1099, -INF)]);
    let cases = [
        (Logits::Flat, Request::default()),
        (Logits::Flat, biased.clone()),
        (Logits::Flat, biased.clone().with_top_k(50).with_top_p(0.95)),
        (Logits::Flat, Request::default().with_temperature(2.0).with_min_p(0.2)),
        (Logits::Flat, biased.with_temperature(4.0).with_top_p(0.8)),
        // The nucleus ends inside a bin of ties, so many trial draws are rejected.
        (Logits::Tied, Request::default().with_temperature(4.0).with_top_p(0.4)),
        (Logits::Bimodal, Request::default().with_temperature(9.0).with_top_k(600).with_top_p(0.9)),
    ];
    for (shape, request) in cases {
        let row = shape.row(vocab, 1);
        let requests: Vec<_> =
            (0..slots as u64).map(|seed| request.clone().with_seed(seed)).collect();
        let mut sampler =
            sampler_with(SamplerConfig::new(vocab, slots).with_bias_entries(3), &requests, device);
        let logits = f32s(&vec![&row; slots], device);
        let tokens: Vec<i32> =
            (0..steps).flat_map(|_| read_ints(sampler.sample(logits.clone()).tokens)).collect();
        assert_fits(
            &tokens,
            &reference(&row, &request, &History::default(), None).unwrap(),
            &format!("{shape:?} {request:?}"),
        );
    }
}

/// The tokens of three steps, for the rows in `order`, `at_once` to a call.
fn tokens_by_row(
    sampler: &mut Sampler,
    rows: &[Vec<f32>],
    order: &[i32],
    at_once: usize,
    device: &Device,
) -> Vec<Vec<i32>> {
    let mut tokens = vec![Vec::new(); rows.len()];
    for slots in (0..3).flat_map(|_| order.chunks(at_once)) {
        let logits =
            f32s(&slots.iter().map(|&slot| &rows[slot as usize]).collect::<Vec<_>>(), device);
        let sampled = sampler.sample(Batch::from(logits).with_slots(i32s(slots, device)));
        slots
            .iter()
            .zip(read_ints(sampled.tokens))
            .for_each(|(&slot, token)| tokens[slot as usize].push(token));
    }
    tokens
}

fn adjusted_case(count: usize, vocab: usize) -> (SamplerConfig, Vec<Request>, Vec<Vec<f32>>) {
    let rng = &mut StdRng::seed_from_u64(2);
    let requests = cycled(&assorted_requests(), count)
        .into_iter()
        .map(|request| with_adjustments(request, vocab, rng));
    (
        SamplerConfig::new(vocab, count).with_history(16).with_bias_entries(4),
        requests.collect(),
        assorted_rows(count, vocab, DType::F32, 2),
    )
}

fn a_token_does_not_depend_on_the_batch(device: &Device) {
    let (config, requests, rows) = adjusted_case(22, 20_000);
    let run = |order: &[i32], at_once| {
        tokens_by_row(&mut sampler_with(config, &requests, device), &rows, order, at_once, device)
    };
    let (forwards, backwards): (Vec<i32>, Vec<i32>) = ((0..22).collect(), (0..22).rev().collect());
    let together = run(&forwards, 22);
    assert_eq!(run(&backwards, 22), together);
    assert_eq!(run(&forwards, 1), together);
}

fn a_token_does_not_depend_on_the_plan_or_the_capacities(device: &Device) {
    let (config, requests, rows) = adjusted_case(11, 40_000);
    let order: Vec<i32> = (0..11).collect();
    let run = |config| {
        tokens_by_row(&mut sampler_with(config, &requests, device), &rows, &order, 11, device)
    };
    let want = run(config);
    for plan in Plan::for_sampling([11, 40_000], device) {
        assert_eq!(run(config.with_plan(plan)), want, "{plan}");
    }
    assert_eq!(
        run(config.with_history(2000).with_bias_entries(9).with_logprobs(LogprobSource::Final)),
        want
    );
    assert_eq!(run(config.with_logprobs(LogprobSource::Unmodified).with_top_n(5)), want);

    let (config, requests, rows) = adjusted_case(11, 300);
    let run = |config| {
        tokens_by_row(&mut sampler_with(config, &requests, device), &rows, &order, 11, device)
    };
    assert_eq!(run(config.with_history(2000)), run(config.with_plan(odd_plan(device))));
}

fn seeds_differ_and_steps_reach_every_token(device: &Device) {
    let (rows, config) = (vec![vec![0.0; 256]; 64], SamplerConfig::new(256, 64));
    let seeded: Vec<_> = (1..=64).map(|seed| Request::default().with_seed(seed)).collect();
    let run = |config, order: &[i32], at_once| {
        tokens_by_row(&mut sampler_with(config, &seeded, device), &rows, order, at_once, device)
    };
    let (forwards, backwards): (Vec<i32>, Vec<i32>) = ((0..64).collect(), (0..64).rev().collect());
    let together = run(config, &forwards, 64);
    assert_eq!(
        [&run(config, &backwards, 64), &run(config.with_truncation(false), &forwards, 1)],
        [&together; 2]
    );
    assert!(together.iter().map(|tokens| tokens[0]).collect::<BTreeSet<_>>().len() > 40);

    // Seed 1 over steps 0 to 8191, as 64 stretches of 128.
    let mut sampler = sampler_with(config, &vec![seeded[0].clone(); 64], device);
    (0..64).for_each(|slot| {
        sampler.set_history(slot, &History::default().with_step(slot as u32 * 128)).unwrap()
    });
    let logits = f32s(&rows, device);
    let drawn: BTreeSet<i32> =
        (0..128).flat_map(|_| read_ints(sampler.sample(logits.clone()).tokens)).collect();
    assert_eq!(drawn.len(), 256);
}

/// Runs SplitMix64 backwards, to the seed whose first step has these bits.
pub fn seed_for(bits: u64) -> u64 {
    let unshift = |value: u64, shift: u32| value ^ value >> shift ^ value >> (2 * shift);
    let unscramble = |value: u64| {
        let value = unshift(value, 31).wrapping_mul(0x3196_42B2_D24D_8EC3);
        unshift(unshift(value, 27).wrapping_mul(0x96DE_1B17_3F11_9089), 30)
    };
    let seed = unscramble(unscramble(bits).wrapping_sub(0x9E37_79B9_7F4A_7C15));
    assert_eq!(fused_ops_kernels::sampling::random_bits(seed, 0), bits);
    seed
}

fn the_extreme_random_bits_draw_a_kept_token(device: &Device) {
    for vocab in [4, 1000] {
        let mut row = vec![0.0; vocab];
        (row[0], row[vocab - 1]) = (-INF, -INF);
        for request in assorted_requests() {
            let requests = [0, u64::MAX].map(|bits| request.clone().with_seed(seed_for(bits)));
            let sampled = sampler_with(SamplerConfig::new(vocab, 2), &requests, device)
                .sample(f32s(&[&row; 2], device));
            let selection = reference(&row, &request, &History::default(), None).unwrap();
            assert!(
                read_ints(sampled.tokens).iter().all(|&token| selection.may_draw(token as u32)),
                "{request:?}"
            );
            assert_eq!(read_ints(sampled.flagged), [0, 0]);
        }
    }
}
