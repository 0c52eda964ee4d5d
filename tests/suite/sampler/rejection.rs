//! Verification with the drafter's probabilities, which must keep the target's distribution.

use super::{
    draws::{assert_fits, chi_square, seed_for},
    verify::{drafts, emitted},
    *,
};
use burn_fused_ops::{Drafts, Plan};
use fused_ops_reference::inputs::Logits;

const ROWS: usize = 256;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        rejection_sampling_keeps_the_distribution,
        a_drafter_may_have_the_same_seed,
        a_draft_with_no_probability_is_never_accepted,
        no_plan_changes_a_replacement,
    );
}

fn seeded(config: SamplerConfig, request: &Request, device: &Device) -> Sampler {
    let requests =
        Vec::from_iter((0..config.slots as u64).map(|seed| request.clone().with_seed(seed)));
    sampler_with(config, &requests, device)
}

/// One draft for each row, drawn from `logits` with the seed and the step that its target has.
fn draft(drafter: &mut Sampler, logits: Tensor<2>) -> Drafts {
    let probabilities = drafter.probabilities(logits.clone()).values.unsqueeze_dim(1);
    Drafts::new(drafter.sample(logits).tokens.unsqueeze_dim(1)).with_probabilities(probabilities)
}

/// The drafts, and the first token that each gave. The target's chains end there, so both samplers keep step.
fn first_tokens(
    target: &mut Sampler,
    [p, q]: [&[f32]; 2],
    steps: usize,
    device: &Device,
) -> Vec<(i32, i32)> {
    let config = SamplerConfig::new(q.len(), ROWS);
    let (mut drafter, dead) = (seeded(config, &Request::default(), device), vec![-INF; p.len()]);
    let logits = f32s(&[p, &dead].repeat(ROWS), device);
    let step = |_| {
        let drafts = draft(&mut drafter, f32s(&vec![q; ROWS], device));
        let guesses = read_ints(drafts.tokens.clone());
        guesses.into_iter().zip(emitted(&target.verify(logits.clone(), drafts)).concat())
    };
    let pairs: Vec<_> = (0..steps).flat_map(step).collect();
    assert_eq!(pairs.len(), steps * ROWS);
    pairs
}

fn rejection_sampling_keeps_the_distribution(device: &Device) {
    let biased = Request::default().with_logit_bias(vec![(3, 2.0), (7, -INF)]);
    for (vocab, request) in [
        (12, Request::default().with_temperature(2.0)),
        (40, biased.clone().with_temperature(3.0).with_top_k(20).with_top_p(0.9)),
        (600, biased.with_temperature(4.0).with_top_p(0.8)),
    ] {
        let (p, noise) = (Logits::Flat.row(vocab, 1), Logits::Flat.row(vocab, 2));
        let q = Vec::from_iter(
            p.iter().zip(noise).map(|(logit, noise)| logit / request.temperature + noise / 2.0),
        );
        let config = SamplerConfig::new(vocab, ROWS).with_bias_entries(2);
        let pairs = first_tokens(&mut seeded(config, &request, device), [&p, &q], 16, device);
        let (selection, context) =
            (reference(&p, &request, &History::default(), None).unwrap(), format!("{request:?}"));
        assert_fits(&Vec::from_iter(pairs.iter().map(|pair| pair.1)), &selection, &context);

        // Without the correction, a rejected draft is replaced by a draw from `p` itself.
        let mut plain = seeded(config, &request, device);
        (0..ROWS)
            .for_each(|slot| plain.set_history(slot, &History::default().with_step(1000)).unwrap());
        let redrawn =
            (0..16).flat_map(|_| read_ints(plain.sample(f32s(&vec![&p; ROWS], device)).tokens));
        let uncorrected = pairs
            .iter()
            .zip(redrawn)
            .map(|(&(draft, token), other)| if token == draft { token } else { other });
        let (statistic, limit) = chi_square(&Vec::from_iter(uncorrected), &selection, &context);
        assert!(vocab > 100 || statistic > limit, "{context}: {statistic} would pass too");
    }
}

fn a_drafter_may_have_the_same_seed(device: &Device) {
    let [p, q] = [[0.5f32, 0.3, 0.2], [0.2, 0.2, 0.6]].map(|shares| shares.map(f32::ln));
    let mut target = seeded(SamplerConfig::new(3, ROWS), &Request::default(), device);
    let pairs = first_tokens(&mut target, [&p, &q], 32, device);
    let all = pairs.len() as f64;
    let assert_share = |want: f64, counts: &dyn Fn(i32, i32) -> bool| {
        let share =
            pairs.iter().filter(|&&(draft, token)| counts(draft, token)).count() as f64 / all;
        assert!(
            (share - want).abs() <= 5.0 * (want * (1.0 - want) / all).sqrt(),
            "{share}, not {want}"
        );
    };
    assert_share(0.6, &|draft, token| draft == token);
    for (id, replacing, any) in [(0, 0.3, 0.5), (1, 0.1, 0.3), (2, 0.0, 0.2)] {
        assert_share(replacing, &|draft, token| draft != token && token == id);
        assert_share(any, &|_, token| token == id);
    }
}

/// The first seed makes the acceptance's random bits all 0.
fn a_draft_with_no_probability_is_never_accepted(device: &Device) {
    let zeroing = 0x9E37_79B9_7F4A_7C15u64.wrapping_neg();
    let seeds = [zeroing, 0, u64::MAX].map(seed_for);
    assert_eq!(fused_ops_kernels::sampling::verification_bits(seeds[0], 0)[0], 0);
    let requests = seeds.map(|seed| Request::default().with_seed(seed));
    let mut sampler = sampler_with(SamplerConfig::new(3, 3), &requests, device);
    let probabilities = f32s(&[[1.0, 0.0, 0.0]; 3], device).unsqueeze_dim(1);
    let drafts = drafts(&[[0]; 3], device).with_probabilities(probabilities);
    let tokens = emitted(&sampler.verify(f32s(&[[-INF, 0.0, 0.0]; 6], device), drafts));
    assert!(tokens.iter().all(|row| matches!(row[..], [1 | 2])), "{tokens:?}");
}

/// Each row's drafts are drawn from its target's own logits, unfiltered, so many are accepted.
fn no_plan_changes_a_replacement(device: &Device) {
    let (vocab, requests, most) = (5000, assorted_requests(), 2);
    let (rows, config) = (requests.len(), SamplerConfig::new(vocab, requests.len()));
    let rows_of_logits = assorted_rows(rows * (most + 1), vocab, DType::F32, 4);
    let logits = f32s(&rows_of_logits, device).reshape([rows, most + 1, vocab]);
    let mut drafter = seeded(config, &Request::default(), device);
    let each = (0..most)
        .map(|position| draft(&mut drafter, logits.clone().narrow(1, position, 1).squeeze_dim(1)));
    let (tokens, probabilities) = each.map(|own| (own.tokens, own.probabilities.unwrap())).unzip();
    let drafts =
        Drafts::new(Tensor::cat(tokens, 1)).with_probabilities(Tensor::cat(probabilities, 1));

    let verify = |plan| {
        emitted(
            &sampler_with(config.with_plan(plan), &requests, device)
                .verify(logits.clone(), drafts.clone()),
        )
    };
    let want = verify(Plan::default());
    assert!(
        [1, most + 1].iter().all(|&len| want.iter().any(|tokens| tokens.len() == len)),
        "{want:?}"
    );
    for ((tokens, request), logits) in
        want.iter().zip(&requests).zip(rows_of_logits.chunks(most + 1))
    {
        for (&token, row) in tokens.iter().zip(logits) {
            assert!(
                reference(row, request, &History::default(), None).unwrap().may_draw(token as u32)
            );
        }
    }
    for plan in
        Plan::for_sampling([rows * (most + 1), vocab], device).into_iter().chain([odd_plan(device)])
    {
        assert_eq!(verify(plan), want, "{plan}");
    }
}
