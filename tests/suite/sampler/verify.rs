//! Verification without the drafter's probabilities, which must give the tokens of plain decoding.

use super::*;
use burn_fused_ops::{Batch, Drafts, LogprobSource, Plan, Verified};
use rand::SeedableRng;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        verification_holds,
        an_accepted_draft_is_penalised,
        nothing_follows_an_end_token_or_a_wrong_draft,
        a_bad_chain_is_flagged_and_loses_nothing,
        a_dead_position_ends_its_chain,
        drafts_of_the_wrong_shape_are_refused,
    );
}

pub fn drafts<R: AsRef<[i32]>>(rows: &[R], device: &Device) -> Drafts {
    let tokens: Vec<i32> = rows.iter().flat_map(AsRef::as_ref).copied().collect();
    Drafts::new(i32s(&tokens, device).reshape([rows.len(), rows[0].as_ref().len()]))
}

/// Each row's tokens.
pub fn emitted(verified: &Verified) -> Vec<Vec<i32>> {
    let (tokens, counts) = (read_ints(verified.tokens.clone()), read_ints(verified.counts.clone()));
    let row = |(row, count): (&[i32], i32)| {
        let (own, rest) = row.split_at(count as usize);
        assert!(rest.iter().all(|&token| token == -1), "{row:?} has {count} tokens");
        own.to_vec()
    };
    tokens.chunks(verified.tokens.dims()[1]).zip(counts).map(row).collect()
}

/// Greedy rows emit `tokens`, one at each position.
fn forcing(tokens: &[usize], vocab: usize, device: &Device) -> Tensor<2> {
    let row = |&token: &usize| Vec::from_iter((0..vocab).map(|id| f32::from(id == token)));
    f32s(&Vec::from_iter(tokens.iter().map(row)), device)
}

/// Two samplers go through the same logits: one a position at a time, and one a chain at a time. The
/// history is short, so that rings wrap and overflow.
fn verification_holds(device: &Device) {
    let cases = [
        (37, 3, 9, LogprobSource::Final),
        (1100, 4, 64, LogprobSource::Unmodified),
        (5, 15, 40, LogprobSource::Final),
    ];
    for (seed, (vocab, most, history, source)) in (0..).zip(cases) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let requests: Vec<_> =
            assorted_requests().into_iter().map(|own| with_adjustments(own, vocab, rng)).collect();
        let (rows, positions) = (requests.len(), most + 1);
        let config = SamplerConfig::new(vocab, rows).with_history(history).with_bias_entries(4);
        let config = config.with_logprobs(source).with_top_n(2);
        let plan = if seed == 1 { odd_plan(device) } else { Plan::default() };
        let [mut plain, mut chained] =
            [config, config.with_plan(plan)].map(|own| sampler_with(own, &requests, device));
        let slots = Vec::from_iter((0..rows as i32).rev());
        let batch = |logits: &[Vec<f32>], grammar: &[Vec<u32>]| {
            let batch = Batch::from(f32s(logits, device)).with_slots(i32s(&slots, device));
            batch.with_grammar(grammar_tensor(grammar, device))
        };

        for round in 0..3 {
            let logits = assorted_rows(rows * positions, vocab, DType::BF16, seed * 3 + round);
            let grammar = random_grammar(rows * positions, vocab, rng);
            let counts =
                Vec::from_iter((0..rows).map(|_| rng.random_range(0..=2 * most).min(most)));
            let wrong = Vec::from_iter((0..rows).map(|_| rng.random_range(0..2 * most)));
            let (mut want, mut want_logprobs) = (vec![Vec::new(); rows], vec![Vec::new(); rows]);
            let (mut guesses, mut want_flags) = (vec![vec![0; most]; rows], vec![0; rows]);
            for position in 0..positions {
                let is_live = |row: usize| {
                    want[row].len() == position && position <= counts[row].min(wrong[row])
                };
                let live =
                    Vec::from_iter((0..rows).map(|row| if is_live(row) { slots[row] } else { -1 }));
                let own =
                    batch(&at(&logits, position, positions), &at(&grammar, position, positions));
                let sampled = plain.sample(own.with_slots(i32s(&live, device)));
                let (tokens, flags) = (read_ints(sampled.tokens), read_ints(sampled.flagged));
                let logprobs = sampled.logprobs.unwrap();
                let (drawn, top) = (read(logprobs.token).concat(), read_ints(logprobs.top_tokens));
                for row in (0..rows).filter(|&row| live[row] >= 0 && flags[row] == 0) {
                    want[row].push(tokens[row]);
                    want_logprobs[row].push((drawn[row].to_bits(), top[2 * row], top[2 * row + 1]));
                    if let Some(guess) = guesses[row].get_mut(position) {
                        *guess = (tokens[row] + i32::from(position == wrong[row])) % vocab as i32;
                    }
                }
                if position == 0 {
                    want_flags = flags;
                }
            }

            let counts = i32s(&Vec::from_iter(counts.iter().map(|&count| count as i32)), device);
            let verified = chained
                .verify(batch(&logits, &grammar), drafts(&guesses, device).with_counts(counts));
            assert_eq!(emitted(&verified), want, "{vocab} tokens, round {round}");
            assert_eq!(read_ints(verified.flagged), want_flags);
            assert!(round > 0 || want.iter().any(|tokens| tokens.len() > 2));
            let logprobs = verified.logprobs.unwrap();
            let (drawn, top) = (read(logprobs.token).concat(), read_ints(logprobs.top_tokens));
            for (row, want) in want_logprobs.into_iter().enumerate() {
                let got = (row * positions..)
                    .map(|at| (drawn[at].to_bits(), top[2 * at], top[2 * at + 1]));
                assert_eq!(Vec::from_iter(got.take(want.len())), want);
                assert_eq!(chained.history(row).unwrap(), plain.history(row).unwrap());
            }
        }
    }
}

/// Each chain's row at `position`.
fn at<T: Clone>(rows: &[T], position: usize, positions: usize) -> Vec<T> {
    rows[position..].iter().step_by(positions).cloned().collect()
}

fn an_accepted_draft_is_penalised(device: &Device) {
    let request = Request::greedy().with_presence_penalty(1.0);
    let mut sampler = sampler_with(SamplerConfig::new(3, 1).with_history(4), &[request], device);
    let verified = sampler.verify(f32s(&[[2.0, 1.5, 0.0]; 3], device), drafts(&[[0, 0]], device));
    assert_eq!(emitted(&verified), [[0, 1]]);
}

fn nothing_follows_an_end_token_or_a_wrong_draft(device: &Device) {
    let mut sampler =
        sampler_with(SamplerConfig::new(9, 1).with_history(8), &[Request::greedy()], device);
    let mut verify = |guesses: [i32; 3]| {
        let drafts = drafts(&[guesses], device).with_end_tokens(i32s(&[-1, 2], device));
        emitted(&sampler.verify(forcing(&[5, 2, 7, 8], 9, device), drafts))
    };
    assert_eq!(verify([5, 2, 7]), [[5, 2]]);
    assert_eq!(verify([4, 2, 7]), [[5]]);
    assert_eq!(
        sampler.history(0).unwrap(),
        History::default().with_output(vec![5, 2, 5]).with_step(3)
    );
}

fn a_bad_chain_is_flagged_and_loses_nothing(device: &Device) {
    let requests = vec![Request::greedy().with_frequency_penalty(0.25); 6];
    let mut sampler = sampler_with(SamplerConfig::new(4, 6).with_history(8), &requests, device);
    let guesses = [[1, 4], [-1, 2], [1, 2], [1, 2], [1, i32::MAX], [1, 2], [1, 2], [9, 9]];
    let drafts = drafts(&guesses, device).with_counts(i32s(&[2, 1, 3, -1, 1, 2, 2, 2], device));
    let batch = Batch::from(forcing(&[1, 2, 3].repeat(8), 4, device));
    let batch = batch.with_slots(i32s(&[0, 1, 2, 3, 4, 5, 6, -1], device));
    let mut probabilities = vec![[0.25; 4]; 16];
    probabilities[11][2] = NAN;
    let probabilities = f32s(&probabilities, device).reshape([8, 2, 4]);
    let verified = sampler.verify(batch, drafts.with_probabilities(probabilities));
    assert_eq!(emitted(&verified), [&[][..], &[], &[], &[], &[1, 2], &[], &[], &[]]);
    assert_eq!(read_ints(verified.flagged), [1, 1, 1, 1, 0, 1, 1, 0]);
    for slot in [0, 1, 2, 3, 5] {
        assert_eq!(sampler.history(slot).unwrap(), History::default());
    }
}

fn a_dead_position_ends_its_chain(device: &Device) {
    let mut sampler = sampler_with(SamplerConfig::new(2, 3), &vec![Request::greedy(); 3], device);
    let mut logits = vec![[0.0, 1.0]; 9];
    (logits[0], logits[4], logits[8]) = ([NAN, 0.0], [-INF; 2], [NAN; 2]);
    let verified = sampler.verify(f32s(&logits, device), drafts(&[[1, 1], [1, 1], [0, 1]], device));
    assert_eq!(
        (emitted(&verified), read_ints(verified.flagged)),
        (vec![vec![], vec![1], vec![1]], vec![1, 0, 0])
    );
}

fn drafts_of_the_wrong_shape_are_refused(device: &Device) {
    let mut sampler = sampler_with(SamplerConfig::new(2, 1), &[Request::greedy()], device);
    let (one, logits) = (drafts(&[[1]], device), |rows: usize| forcing(&vec![1; rows], 2, device));
    for (rows, drafts, words) in [
        (17, drafts(&[[1; 16]], device), "1 to 15 drafts"),
        (3, one.clone(), "2 rows of logits for each of 1"),
        (4, drafts(&[[1]; 2], device), "at most 1 rows"),
        (2, one.clone().with_counts(i32s(&[1, 1], device)), "a count of drafts"),
        (2, one.clone().with_probabilities(logits(2).unsqueeze()), "probabilities as [1, 1, 2]"),
        (2, one.clone().with_end_tokens(i32s(&[0; 257], device)), "at most 256 end tokens"),
    ] {
        assert_panics(words, || sampler.verify(logits(rows), drafts));
    }
    assert_eq!(emitted(&sampler.verify(logits(2), one)), [[1, 1]]);
    assert_eq!(sampler.history(0).unwrap().step, 2);
}
