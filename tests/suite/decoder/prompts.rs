//! Prompts, the pages that a decoder hands out, and steps of several sizes.

use super::{lively, tokens};
use crate::support::*;
use burn::tensor::{DType, Device, Tensor};
use burn_fused_ops::*;
use fused_ops_reference::inputs::noise;
use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering},
};

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        a_prompt_gives_the_same_logits_at_any_chunk_size,
        a_long_prompt_does_not_stall_the_other_rows,
        prompts_share_the_full_pages_of_a_prefix,
        a_parked_row_serves_the_next_turn,
        rows_wait_for_pages_and_go_on,
        a_sliding_window_gives_its_pages_back,
        a_step_is_the_smallest_that_holds_the_live_rows,
        rows_that_come_and_go_match_the_reference,
        a_failed_chunk_is_prefilled_again,
        bad_prompts_are_named_and_change_nothing,
    );
    tests!(suite, Needs::Matmul; a_llama_prefills_in_chunks);
}

const VOCAB: usize = 16;
const ROWS: usize = 5;
const PAGE: usize = 4;
const PAGES: usize = 12;
const WINDOW: usize = 6;

/// Its logits are the mean of its tokens' embeddings, plus the mean of the last [`WINDOW`].
struct Means {
    embedding: Tensor<2>,
    /// The tokens of each call.
    calls: Arc<Mutex<Vec<usize>>>,
    fails: Arc<AtomicBool>,
}

impl DecodeModel for Means {
    fn decode(&self, step: &DecodeStep, caches: &mut [KvCache]) -> Tensor<2> {
        let [rows] = step.tokens.dims();
        self.calls.lock().unwrap().push(rows);
        let values =
            self.embedding.clone().select(0, step.tokens.clone()).reshape([rows, 1, VOCAB]);
        let mut mean = |cache: usize, options: AttentionOptions| {
            let (slots, pages) = step.of_cache(cache);
            caches[cache].write(values.zeros_like(), values.clone(), slots.clone());
            assert!(!self.fails.load(Ordering::Relaxed), "told to fail");
            caches[cache].attend(values.zeros_like(), pages, options)
        };
        let options = AttentionOptions::default();
        (mean(0, options) + mean(1, options.with_window(WINDOW))).reshape([rows, VOCAB])
    }

    fn sliding_window(&self, cache: usize) -> Option<usize> {
        (cache == 1).then_some(WINDOW)
    }
}

fn embedding() -> Vec<Vec<f32>> {
    noise(VOCAB * VOCAB, 2.0, 5).chunks(VOCAB).map(<[f32]>::to_vec).collect()
}

fn config() -> DecoderConfig {
    let sampler = SamplerConfig::new(VOCAB, ROWS).with_logprobs(LogprobSource::Unmodified);
    DecoderConfig::new(sampler, [PAGES, PAGE])
}

/// With that many pages in the full cache, and in the windowed one.
fn decoder(pages: [usize; 2], config: DecoderConfig, device: &Device) -> Decoder<Means> {
    let cache =
        |pages| KvCache::new(KvCacheConfig::new([pages, PAGE], [1, VOCAB], DType::F32), device);
    let (calls, fails) = Default::default();
    let model = Means { embedding: f32s(&embedding(), device), calls, fails };
    Decoder::new(model, pages.map(|pages| cache(pages).unwrap()).into(), config, device).unwrap()
}

fn text(len: usize, seed: u64) -> Vec<u32> {
    noise(len, 1.0, seed).iter().map(|value| value.to_bits() % 251 % VOCAB as u32).collect()
}

/// The rows' sequences, which each step is checked against.
#[derive(Default)]
struct Texts([Vec<u32>; ROWS]);

impl Texts {
    fn submit(&mut self, decoder: &mut Decoder<Means>, row: usize, tokens: Vec<u32>) {
        let prompt =
            Prompt::new(tokens.clone()).with_request(Request::default().with_seed(row as u64));
        decoder.submit(row, &prompt).unwrap();
        self.0[row] = tokens;
    }

    #[track_caller]
    fn step(&mut self, decoder: &mut Decoder<Means>) -> Vec<Next> {
        let (step, embedding) = (decoder.step().unwrap(), embedding());
        let logprobs = decoder.logprobs().map(|logprobs| read(logprobs.token).remove(0));
        for (row, text) in self.0.iter_mut().enumerate() {
            let Next::Token(token) = step[row] else { continue };
            let mean = |seen: &[u32], column: usize| {
                seen.iter().map(|&id| f64::from(embedding[id as usize][column])).sum::<f64>()
                    / seen.len() as f64
            };
            let logit = |column| {
                mean(text, column) + mean(&text[text.len().saturating_sub(WINDOW)..], column)
            };
            let want =
                logit(token as usize) - (0..VOCAB).map(|id| logit(id).exp()).sum::<f64>().ln();
            let got = f64::from(logprobs.as_ref().unwrap()[row]);
            assert!(
                (got - want).abs() < 1e-4,
                "row {row} after {} tokens: {got}, not {want}",
                text.len()
            );
            assert_eq!(decoder.position(row), Some(text.len()));
            text.push(token);
        }
        step
    }
}

fn has_drawn(next: Next) -> bool {
    matches!(next, Next::Token(_))
}

fn a_prompt_gives_the_same_logits_at_any_chunk_size(device: &Device) {
    for chunk in [1, 3, 4, 64] {
        let config = config().with_prefill_tokens(chunk).with_fewest_rows(ROWS);
        let (mut decoder, mut texts) = (decoder([PAGES; 2], config, device), Texts::default());
        texts.submit(&mut decoder, 3, text(14, 1));
        for step in 1..13usize.div_ceil(chunk) {
            assert_eq!(texts.step(&mut decoder)[3], Next::Prefilling);
            assert_eq!(decoder.position(3), Some(step * chunk));
        }
        (0..3).for_each(|_| assert!(has_drawn(texts.step(&mut decoder)[3])));
        assert_eq!(decoder.history(3).unwrap().prompt, text(14, 1));
    }
}

fn a_long_prompt_does_not_stall_the_other_rows(device: &Device) {
    let mut decoder = decoder([2 * PAGES; 2], config().with_prefill_tokens(8), device);
    decoder.warm_up_prompts(8, &WarmUpOptions::default(), |_| {}).unwrap();
    let (mut texts, calls) = (Texts::default(), decoder.parts().0.calls.clone());
    texts.submit(&mut decoder, 4, text(3, 1));
    texts.submit(&mut decoder, 0, text(30, 2));
    texts.submit(&mut decoder, 2, text(4, 3));
    calls.lock().unwrap().clear();
    for step in 0..6 {
        let next = texts.step(&mut decoder);
        assert_eq!([4, 0, 2].map(|row| has_drawn(next[row])), [true, step >= 3, step >= 4]);
    }
    assert_eq!(calls.lock().unwrap().iter().max(), Some(&8));
}

fn prompts_share_the_full_pages_of_a_prefix(device: &Device) {
    let (mut decoder, mut texts) = (decoder([20, 20], config(), device), Texts::default());
    let with_ending = |ending: &[u32]| [&text(10, 1), ending].concat();
    texts.submit(&mut decoder, 0, with_ending(&[1]));
    texts.submit(&mut decoder, 1, with_ending(&[2]));
    texts.submit(&mut decoder, 2, text(10, 1)[..9].to_vec());
    assert_eq!(texts.step(&mut decoder).into_iter().filter(|&next| has_drawn(next)).count(), 3);
    assert_eq!(decoder.free_pages(), 20 - 2 - 3);

    // The prefix outlives the row that wrote it, while other pages are used again.
    decoder.stop(0).unwrap();
    texts.submit(&mut decoder, 3, text(20, 9));
    texts.submit(&mut decoder, 4, with_ending(&[3, 4]));
    (0..6).for_each(|_| assert!(texts.step(&mut decoder)[1..].iter().all(|&next| has_drawn(next))));
    // By now the others' windows have left the prefix, which must be cached anew.
    texts.submit(&mut decoder, 3, with_ending(&[5]));
    assert!(has_drawn(texts.step(&mut decoder)[3]));
    (0..ROWS).for_each(|row| decoder.stop(row).unwrap());
    assert_eq!((decoder.free_pages(), decoder.free_window_pages()), (20, Some(20)));
}

fn a_parked_row_serves_the_next_turn(device: &Device) {
    let (mut decoder, mut texts) = (decoder([20, 20], config(), device), Texts::default());
    let calls = decoder.parts().0.calls.clone();
    texts.submit(&mut decoder, 2, text(13, 1));
    // Each turn has three tokens after the answer, and goes on from the last full page.
    for (row, answer, prefilled) in [(2, 3, 6), (2, 1, 3), (0, 2, 5)] {
        (0..answer).for_each(|_| assert!(has_drawn(texts.step(&mut decoder)[2])));
        decoder.park(2).unwrap();
        assert_eq!(texts.step(&mut decoder), [Next::Idle; ROWS]);
        let turn = [&texts.0[2][..], &[1, 2, 3]].concat();
        texts.submit(&mut decoder, row, turn);
        calls.lock().unwrap().clear();
        assert!(has_drawn(texts.step(&mut decoder)[row]));
        assert_eq!(calls.lock().unwrap()[0], prefilled);
    }
}

fn rows_wait_for_pages_and_go_on(device: &Device) {
    let (mut decoder, mut texts) = (decoder([4, 8], config(), device), Texts::default());
    texts.submit(&mut decoder, 0, text(7, 1));
    texts.submit(&mut decoder, 1, text(13, 2));
    for _ in 0..2 {
        let next = texts.step(&mut decoder);
        assert_eq!((has_drawn(next[0]), next[1]), (true, Next::OutOfPages));
    }
    assert_eq!(texts.step(&mut decoder)[..2], [Next::OutOfPages; 2]);
    assert_eq!((decoder.free_pages(), decoder.position(1)), (0, Some(8)));
    decoder.stop(0).unwrap();
    assert!(has_drawn(texts.step(&mut decoder)[1]));
    assert_eq!(decoder.position(0), None);
}

fn a_sliding_window_gives_its_pages_back(device: &Device) {
    let (mut decoder, mut texts) = (decoder([PAGES, 3], config(), device), Texts::default());
    texts.submit(&mut decoder, 1, text(30, 1));
    let steps = std::iter::repeat_with(|| texts.step(&mut decoder)[1]).take(40);
    let outcomes: Vec<Next> = steps.take_while(|&next| next != Next::Flagged).collect();
    assert!(!outcomes.contains(&Next::OutOfPages), "{outcomes:?}");
    assert_eq!((texts.0[1].len(), decoder.flag(1)), (PAGES * PAGE + 1, Some(Flag::TooLong)));
    assert_eq!(decoder.free_window_pages(), Some(3));
}

fn a_step_is_the_smallest_that_holds_the_live_rows(device: &Device) {
    let mut decoder = decoder([20, 20], config().with_eager(true), device);
    let (mut texts, calls) = (Texts::default(), decoder.parts().0.calls.clone());
    calls.lock().unwrap().clear();
    for row in (0..ROWS).rev() {
        texts.submit(&mut decoder, row, vec![row as u32]);
        texts.step(&mut decoder);
    }
    for row in [4, 0, 3, 2] {
        decoder.stop(row).unwrap();
        texts.step(&mut decoder);
    }
    assert_eq!(*calls.lock().unwrap(), [1, 2, 4, 4, 5, 4, 4, 2, 1]);
}

/// Each row also has a grammar of its own, which must move with it.
fn rows_that_come_and_go_match_the_reference(device: &Device) {
    let config = config().with_prefill_tokens(7).with_grammars(true);
    let (mut decoder, mut texts) = (decoder([16, 12], config, device), Texts::default());
    let (choices, mut drawn) = (text(3 * 70, 7), 0);
    for choice in choices.chunks(3) {
        let (row, len) = (choice[0] as usize % ROWS, choice[2] as usize);
        match choice[1] % 4 {
            0 => decoder.stop(row).unwrap(),
            2 if len < 6 => decoder.park(row).unwrap(),
            1 => {
                texts.submit(&mut decoder, row, [text(len / 2 * 2, 1), vec![row as u32]].concat());
                decoder.set_grammar(row, Some(&[0b111 << (3 * row)])).unwrap();
            }
            _ => {}
        }
        for (row, next) in texts.step(&mut decoder).into_iter().enumerate() {
            if let Next::Token(token) = next {
                assert_eq!(token as usize / 3, row);
                drawn += 1;
            }
        }
    }
    assert!(drawn > 50, "{drawn}");
    (0..ROWS).for_each(|row| decoder.stop(row).unwrap());
    assert_eq!((decoder.free_pages(), decoder.free_window_pages()), (16, Some(12)));
}

fn a_failed_chunk_is_prefilled_again(device: &Device) {
    let mut decoder = decoder([20, 20], config().with_prefill_tokens(6), device);
    let (mut texts, fails) = (Texts::default(), decoder.parts().0.fails.clone());
    texts.submit(&mut decoder, 0, text(10, 1));
    texts.submit(&mut decoder, 1, text(10, 1));
    texts.step(&mut decoder);
    fails.store(true, Ordering::Relaxed);
    assert!(decoder.step().unwrap_err().to_string().contains("told to fail"));
    forget_panic();
    fails.store(false, Ordering::Relaxed);
    assert_eq!([0, 1].map(|row| decoder.position(row)), [Some(6), Some(0)]);
    assert_eq!(decoder.free_pages(), 18);
    assert!(texts.step(&mut decoder)[..2].iter().all(|&next| has_drawn(next)));
}

fn bad_prompts_are_named_and_change_nothing(device: &Device) {
    let [mut handing, mut lent] = [[8, 2], [8, 8]].map(|pages| decoder(pages, config(), device));
    let (mut texts, prompt) = (Texts::default(), |len: usize| Prompt::new(text(len, 1)));
    texts.submit(&mut handing, 0, text(3, 1));
    lent.submit(0, &prompt(6).with_pages(vec![0, 1])).unwrap();
    let refusals = [
        (handing.submit(0, &prompt(0)), "at least one token"),
        (handing.submit(0, &prompt(33)), "at most the 32 tokens that the caches hold"),
        (handing.submit(0, &prompt(12)), "at least 3 in each cache with a sliding window"),
        (handing.submit(0, &Prompt::new(vec![16, 1])), "one below 16"),
        (handing.submit(0, &prompt(3).with_cached(1)), "without pages of your own"),
        (handing.submit(ROWS, &prompt(3)), "one below the decoder's 5"),
        (handing.start(0, &Sequence::new(0, 0, vec![1])), "this decoder hands them out"),
        (handing.set_pages(0, &[1]), "this decoder hands them out"),
        (lent.submit(1, &prompt(3)), "earlier sequences"),
        (lent.submit(1, &prompt(5).with_pages(vec![2])), "at most its pages' 4 tokens"),
        (lent.submit(1, &prompt(3).with_pages(vec![8])), "ids below 8"),
        (
            lent.submit(1, &prompt(3).with_pages(vec![2]).with_cached(3)),
            "fewer than the prompt's 3",
        ),
        // The first row has yet to fill that page.
        (
            lent.submit(1, &prompt(6).with_pages(vec![0, 2]).with_cached(4)),
            "only full pages shared",
        ),
    ];
    for (refusal, cause) in refusals {
        let message = refusal.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!(has_drawn(texts.step(&mut handing)[0]));

    let mut texts = Texts([text(6, 1), text(6, 1), vec![], vec![], vec![]]);
    texts.step(&mut lent);
    lent.submit(1, &prompt(6).with_pages(vec![0, 2]).with_cached(4)).unwrap();
    assert!(texts.step(&mut lent)[..2].iter().all(|&next| has_drawn(next)));
}

fn a_llama_prefills_in_chunks(device: &Device) {
    let model = super::model(DType::F32, false, device);
    let [whole, chunked] = [64, 16].map(|chunk| {
        let config = super::config().with_prefill_tokens(chunk).with_fewest_rows(3);
        let mut decoder = super::decoder(&model, config);
        decoder.submit(0, &Prompt::new(text(41, 1)).with_request(lively(1))).unwrap();
        (1..40usize.div_ceil(chunk))
            .for_each(|_| assert_eq!(decoder.step().unwrap()[0], Next::Prefilling));
        (tokens(&mut decoder, 0, 4), read(decoder.logprobs().unwrap().token)[0][0])
    });
    assert_eq!(whole.0, chunked.0);
    assert!((whole.1 - chunked.1).abs() < 1e-4, "{whole:?} and {chunked:?}");
}
