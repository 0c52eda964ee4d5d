//! Drafts from a slot's own history.

use super::*;
use rand::SeedableRng;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; the_longest_match_wins_and_then_the_newest, lookup_holds);
}

fn look_up(sampler: &mut Sampler, slots: &[i32], most: usize, device: &Device) -> Vec<Vec<i32>> {
    let drafts = sampler.look_up(i32s(slots, device), most);
    let (tokens, counts) = (read_ints(drafts.tokens), read_ints(drafts.counts.unwrap()));
    tokens.chunks(most).zip(counts).map(|(row, count)| row[..count as usize].to_vec()).collect()
}

fn the_longest_match_wins_and_then_the_newest(device: &Device) {
    let cases: [(&[u32], &[i32]); 7] = [
        (&[1, 2, 3, 4, 5, 2, 6, 1, 2], &[3, 4, 5]),
        (&[2, 3, 4, 2, 5, 6, 7, 2], &[5, 6, 7]),
        (&[1, 2, 1, 2], &[1, 2, 1]),
        (&[1, 2, 99, 3, 1], &[2]),
        (&[1, 2, 3], &[]),
        (&[1], &[]),
        (&[], &[]),
    ];
    let requests = cases.map(|(prompt, _)| Request::default().with_prompt(prompt.to_vec()));
    let mut sampler = sampler_with(SamplerConfig::new(9, 7).with_history(16), &requests, device);
    assert_eq!(look_up(&mut sampler, &[0, 1, 2, 3, 4, 5, 6], 3, device), cases.map(|case| case.1));
    assert_eq!(look_up(&mut sampler, &[-1, 7, 0], 1, device), [&[][..], &[], &[3]]);
    let mut forgetful = sampler_with(SamplerConfig::new(9, 1), &[], device);
    assert!(look_up(&mut forgetful, &[0], 2, device)[0].is_empty());
}

/// Draws turn the rings.
fn lookup_holds(device: &Device) {
    let (rng, rows, most) = (&mut StdRng::seed_from_u64(0), 6, 5);
    for (vocab, history) in [(2, 700), (3, 11), (20, 300)] {
        let request = |seed| {
            let prompt = (0..history - seed).map(|_| rng.random_range(0..vocab as u32)).collect();
            Request::default().with_seed(seed as u64).with_prompt(prompt)
        };
        let config = SamplerConfig::new(vocab, rows).with_history(history).with_bias_entries(3);
        let mut sampler = sampler_with(config, &Vec::from_iter((0..rows).map(request)), device);
        (0..4).for_each(|_| drop(sampler.sample(f32s(&vec![vec![0.0; vocab]; rows], device))));
        for (slot, got) in
            look_up(&mut sampler, &[0, 1, 2, 3, 4, 5], most, device).into_iter().enumerate()
        {
            let History { prompt, output, .. } = sampler.history(slot).unwrap();
            let text = [prompt, output].concat();
            let end_of = |len: usize| {
                Some(
                    len + text[..text.len() - 1]
                        .windows(len)
                        .rposition(|ngram| text.ends_with(ngram))?,
                )
            };
            let following = (1..=8).rev().find_map(end_of).map_or(&[][..], |end| &text[end..]);
            assert_eq!(
                got,
                Vec::from_iter(following.iter().cycle().take(most).map(|&token| token as i32))
            );
        }
    }
}
