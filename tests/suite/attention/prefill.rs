use super::{Case, config};
use crate::{layers::assert_rows, support::*};
use burn::tensor::{DType, Device, Tensor};
use burn_fused_ops::{AttentionOptions, KvCacheConfig, Pages};
use fused_ops_reference::Expected;

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype(
        "attention::prefill::every_plan_matches_the_reference",
        every_plan_matches_the_reference,
    );
    tests!(suite, Needs::Dtype(DType::F16);
        a_query_sees_the_tokens_up_to_its_own,
        chunks_of_any_size_agree_with_the_whole,
        bad_tensors_touch_no_other_memory,
    );
    tests!(suite, Needs::Nothing; bad_batches_are_refused_on_the_host);
    tests!(suite, Needs::TensorCores; every_head_size_matches_the_reference);
    tests!(suite, Needs::Large(DType::BF16); many_tiles_match_the_reference);
}

fn every_plan_matches_the_reference(device: &Device, dtype: DType) {
    let (plain, options) = (config(16, [2, 64], dtype), AttentionOptions::default());
    for config in [plain, plain.with_fp8(0.03, 0.7)] {
        let mut case =
            Case::new(config, 3, &[1, 9, 0, 300, 47], device).with_queries(&[1, 0, 0, 5, 47]);
        case.check_every_plan(options);
        case.sinks = Some(vec![0.5, -INF, 3.0, -2.0, 30.0, 0.0]);
        case.check_every_plan(options.with_scale(-0.4).with_window(20).with_soft_cap(5.0));
    }
}

fn every_head_size_matches_the_reference(device: &Device) {
    for (head_size, group) in [(32, 1), (96, 7), (128, 4), (160, 2), (256, 1)] {
        let config = config(5, [1, head_size], DType::BF16);
        let mut case = Case::new(config, group, &[150, 3], device).with_queries(&[35, 2]);
        case.check_every_plan(AttentionOptions::default());
    }
}

/// Each cube has several tiles, and each tile more blocks than there are stages.
fn many_tiles_match_the_reference(device: &Device) {
    let counts = [vec![200, 70], vec![3; 150]].concat();
    for head_size in [64, 128] {
        let lengths = [vec![900, 70], vec![40; 150]].concat();
        let mut case = Case::new(config(16, [2, head_size], DType::BF16), 4, &lengths, device)
            .with_queries(&counts);
        case.check_every_plan(AttentionOptions::default());
        case.check_every_plan(AttentionOptions::default().with_window(300));
    }
}

/// Queries are zero and a token's value is its position, so an output is the mean of the positions seen.
fn a_query_sees_the_tokens_up_to_its_own(device: &Device) {
    let means = |lengths: &[i32],
                 counts: &[i32],
                 window: Option<usize>,
                 edit: fn(&mut Case),
                 want: &[f32]| {
        let mut case =
            Case::new(config(16, [1, 64], DType::F16), 1, lengths, device).with_queries(counts);
        edit(&mut case);
        case.queries = case.queries.zeros_like();
        let mut positions = vec![NAN; case.held[0].len()];
        for (sequence, (&length, &count)) in lengths.iter().zip(counts).enumerate() {
            let first = window.map_or(0, |window| (length - count) as usize + 1 - window);
            for token in first..length as usize {
                positions[case.slot(sequence, token).unwrap()] = token as f32;
            }
        }
        case.edit(|held| {
            *held = [(); 2].map(|()| positions.iter().map(|&position| vec![position; 64]).collect())
        });
        for plan in case.plans() {
            let mut options = AttentionOptions::default().with_plan(plan);
            options.window = window;
            let got = case.cache.attend(case.queries.clone(), &case.pages(), options);
            let want: Vec<Vec<f32>> = want.iter().map(|&mean| vec![mean; 64]).collect();
            assert_eq!(read(got), want, "{lengths:?}, {plan}");
        }
    };
    means(&[7], &[2], None, |_| {}, &[2.5, 3.0]);
    means(&[4, 9, 3], &[1, 0, 3], None, |_| {}, &[1.5, 0.0, 0.5, 1.0]);
    means(
        &[300],
        &[200],
        Some(4),
        |_| {},
        &(100..300).map(|position| position as f32 - 1.5).collect::<Vec<_>>(),
    );
    let share_a_prefix = |case: &mut Case| {
        let shared = case.table[0][..2].to_vec();
        case.table[1][..2].copy_from_slice(&shared);
    };
    means(&[35, 35], &[3, 3], None, share_a_prefix, &[16.0, 16.5, 17.0, 16.0, 16.5, 17.0]);
}

/// Both are within the reference's bound, and so within twice that of each other.
fn chunks_of_any_size_agree_with_the_whole(device: &Device) {
    let mut case =
        Case::new(config(16, [1, 64], DType::F16), 2, &[140], device).with_queries(&[140]);
    let options = AttentionOptions::default().with_window(130);
    let want: Vec<Vec<Expected>> = case.want(options.with_plan(case.plans()[0]));
    for size in [140, 129, 64, 33, 7] {
        let table = case.pages().table;
        let chunks =
            case.queries.clone().split(size, 0).into_iter().enumerate().map(|(index, queries)| {
                let count = queries.dims()[0] as i32;
                let pages =
                    Pages::new(table.clone(), i32s(&[(index * size) as i32 + count], device));
                case.cache.attend(queries, &pages.with_starts(i32s(&[0, count], device)), options)
            });
        assert_rows(Tensor::cat(chunks.collect(), 0), want.clone(), &format!("chunks of {size}"));
    }
}

fn bad_tensors_touch_no_other_memory(device: &Device) {
    let options = AttentionOptions::default();
    let mut case = Case::new(config(4, [1, 64], DType::F16), 2, &[22, 24, 8, 8], device)
        .with_queries(&[9, 9, 9, 9]);
    case.edit(|held| held.iter_mut().for_each(|held| held[..4].fill(vec![NAN; 64])));
    let past = case.cache.config().pages as i32;
    case.table[0][..4].copy_from_slice(&[-1, past, i32::MAX, i32::MIN]);
    (case.lengths[1], case.lengths[2]) = (i32::MAX, -5);
    // The first and the last queries are of no sequence, and the last sequence has more than its tokens.
    case.starts = Some(vec![2, 9, 18, 22, 33]);
    case.check_every_plan(options);

    // Starts that do not rise have no right result.
    for starts in [[36, 0, 20, 5, 36], [-7, i32::MAX, 3, i32::MIN, 1 << 30]] {
        let pages = case.pages().with_starts(i32s(&starts, device));
        for plan in case.plans() {
            assert_eq!(
                read(case.cache.attend(case.queries.clone(), &pages, options.with_plan(plan)))
                    .len(),
                72
            );
        }
    }
    case.check_every_plan(options);

    let none = Pages::ragged(&[[]; 0], &[], &[0], &case.cache.config(), device).unwrap();
    assert_eq!(read(case.cache.attend(case.queries.clone(), &none, options)), vec![[0.0; 64]; 72]);
}

fn bad_batches_are_refused_on_the_host(device: &Device) {
    let cache = KvCacheConfig::new([8, 4], [1, 8], DType::F32);
    let tables = [vec![1, 2], vec![3]];
    for (tables, lengths, starts, words) in [
        (&tables, &[5][..], &[0, 1, 2][..], "one for each of 2 sequences"),
        (&tables, &[5, 2], &[0, 1], "one more than the 2 sequences"),
        (&tables, &[5, 2], &[1, 1, 2], "0 first"),
        (&tables, &[5, 2], &[0, 3, 2], "2 after 3"),
        (&tables, &[5, 5], &[0, 1, 2], "at most the 4 that the pages of sequence 1 hold"),
        (&tables, &[5, 2], &[0, 1, 4], "at least the 3 queries of sequence 1"),
        (&[vec![1, 8], vec![3]], &[5, 2], &[0, 1, 2], "ids below 8"),
    ] {
        assert_error(Pages::ragged(tables, lengths, starts, &cache, device), words);
    }
    let pages = Pages::ragged(&tables, &[5, 2], &[0, 3, 4], &cache, device).unwrap();
    assert_eq!(read_ints(pages.table.clone()), [1, 2, 3, -1]);

    let mut case = Case::new(cache, 1, &[5, 2], device);
    assert_panics("one more start than the 2 sequences", || {
        case.cache.attend(
            case.queries.clone(),
            &pages.with_starts(i32s(&[0, 1], device)),
            Default::default(),
        )
    });
}
