//! Steps that verify drafts.

use super::{toy::Falling, *};

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        each_row_accepts_its_own_count,
        drafts_stop_at_a_grammar_an_end_token_and_the_last_page,
        bad_drafts_are_named_and_change_nothing,
        every_drafter_gives_the_plain_tokens,
    );
}

fn toy(
    speculation: Speculation,
    positions: usize,
    device: &Device,
) -> Result<Decoder<Falling>, Error> {
    let setup = toy::config().with_speculation(speculation);
    Decoder::new(Falling::new(positions, device), toy::caches(device)?, setup, device)
}

fn step(decoder: &mut Decoder<impl DecodeModel>) -> Vec<Vec<u32>> {
    decoder.step().unwrap().iter().map(|next| next.tokens().to_vec()).collect()
}

fn each_row_accepts_its_own_count(device: &Device) {
    let mut decoder = toy(Speculation::by_caller(3), 32, device).unwrap();
    assert_eq!(decoder.is_graph(), Falling::new(32, device).decoder().is_graph());
    for (row, drafts) in [&[0, 1, 2][..], &[0, 9, 2], &[]].into_iter().enumerate() {
        decoder.start(row, &toy::counting(row)).unwrap();
        decoder.set_drafts(row, drafts).unwrap();
    }
    assert_eq!(step(&mut decoder), [&[0, 1, 2, 3][..], &[0, 1], &[0]]);
    assert_eq!([0, 1, 2].map(|row| decoder.position(row).unwrap()), [4, 2, 1]);

    decoder.stop(0).unwrap();
    decoder.set_drafts(2, &[1, 2]).unwrap();
    assert_eq!(step(&mut decoder), [&[][..], &[2], &[1, 2, 3]]);
    assert_eq!(decoder.history(2).unwrap().output, [0, 1, 2, 3]);
}

fn drafts_stop_at_a_grammar_an_end_token_and_the_last_page(device: &Device) {
    let mut decoder = toy(Speculation::by_caller(5).with_end_tokens(vec![9]), 12, device).unwrap();
    let guess = |decoder: &mut Decoder<Falling>, first: u32| {
        decoder.set_drafts(0, &Vec::from_iter(first..first + 5)).unwrap();
        step(decoder).swap_remove(0)
    };
    decoder.start(0, &toy::counting(0)).unwrap();
    decoder.set_pages(0, &toy::pages(0)[..1]).unwrap();
    assert_eq!(guess(&mut decoder, 0), [0, 1, 2, 3]);
    assert_eq!(decoder.step().unwrap()[0], Next::OutOfPages);

    decoder.set_pages(0, &toy::pages(0)).unwrap();
    decoder.set_grammar(0, Some(&[!0; 2])).unwrap();
    assert_eq!(guess(&mut decoder, 4), [4]);
    decoder.set_grammar(0, None).unwrap();
    assert_eq!(guess(&mut decoder, 5), [5, 6, 7, 8, 9]);

    assert_eq!(guess(&mut decoder, 10), [10, 11]);
    assert_eq!(
        (decoder.step().unwrap()[0], decoder.flag(0)),
        (Next::Flagged, Some(Flag::PastRopeTable))
    );
}

fn bad_drafts_are_named_and_change_nothing(device: &Device) {
    let other = model(DType::F32, false, device);
    let foreign = {
        let cache = KvCacheConfig::new([24, toy::PAGE], [2, 16], DType::F32);
        Speculation::by_model(
            2,
            other,
            (0..2).map(|_| KvCache::new(cache, device).unwrap()).collect(),
        )
    };
    for (speculation, words) in [
        (Speculation::by_lookup(0), "invalid drafts"),
        (Speculation::by_lookup(16), "invalid drafts"),
        (Speculation::by_lookup(2).with_end_tokens(vec![40]), "ids below 40"),
        (foreign, "the draft model's logits, 320"),
    ] {
        assert_error(toy(speculation, 32, device), words);
    }
    assert_error(Falling::new(32, device).decoder().set_drafts(0, &[0]), "`by_caller`");

    let mut decoder = toy(Speculation::by_caller(2), 32, device).unwrap();
    assert_error(decoder.set_drafts(0, &[0]), "one with a sequence");
    decoder.start(0, &toy::counting(0)).unwrap();
    decoder.set_drafts(0, &[0, 1]).unwrap();
    assert_error(decoder.set_drafts(0, &[0, 1, 2]), "at most the decoder's 2");
    assert_error(decoder.set_drafts(0, &[0, 40]), "one below 40");
    assert_error(decoder.set_drafts(3, &[0]), "invalid row");
    assert_eq!(step(&mut decoder)[0], [0, 1, 2]);
}

/// Under batch invariance the logprobs too are the same, bit for bit.
fn every_drafter_gives_the_plain_tokens(device: &Device) {
    const LEN: usize = 18;
    let (model, config) = (model(DType::F32, false, device), config().with_batch_invariant(true));
    let run = |setup: DecoderSetup, width: usize| {
        let (mut decoder, mut texts, mut steps) =
            (decoder(&model, setup), vec![Vec::new(); ROWS], 0);
        for (row, request) in
            [Request::greedy(), lively(1), lively(2).with_temperature(0.02)].into_iter().enumerate()
        {
            let prompt = Prompt::new([5, 6, 7].repeat(1 + 2 * row)).with_request(request);
            decoder.submit(row, &prompt).unwrap();
        }
        while texts.iter().any(|text| text.len() < LEN) {
            steps += usize::from(texts[0].len() < LEN);
            let (tokens, logprobs) = (step(&mut decoder), read(decoder.logprobs().unwrap().token));
            for (row, (tokens, logprobs)) in
                tokens.into_iter().zip(bits(&logprobs).chunks(width)).enumerate()
            {
                texts[row].extend(tokens.into_iter().zip(logprobs.iter().copied()));
                if texts[row].len() >= LEN {
                    texts[row].truncate(LEN);
                    decoder.stop(row).unwrap();
                }
            }
        }
        (texts, steps)
    };
    let (want, _) = run(config.into(), 1);
    assert_eq!(run(config.with_speculation(Speculation::by_lookup(3)), 4).0, want);
    let itself = Speculation::by_model(2, model.clone(), model.caches([ROWS * PAGES; 2]).unwrap());
    assert_eq!(run(config.with_speculation(itself), 3), (want, LEN / 3));
}
