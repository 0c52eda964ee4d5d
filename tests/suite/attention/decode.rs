use super::{Case, config, tensor_core_head};
use crate::{
    layers::{assert_rows, noise},
    support::*,
};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_fused_ops::{AttentionOptions, Pages, Plan, quantize_fp8};

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype(
        "attention::decode::ragged_batches_match_the_reference",
        ragged_batches_match_the_reference,
    );
    suite.for_each_dtype(
        "attention::decode::quantised_results_are_those_of_two_ops",
        quantised_results_are_those_of_two_ops,
    );
    tests!(suite, Needs::Nothing;
        every_plan_matches_the_reference,
        every_group_size_matches_the_reference,
        fp8_scales_at_their_limits_match_the_reference,
        extreme_scores_match_the_reference,
        long_contexts_match_the_reference,
        skewed_batches_match_the_reference,
        nothing_but_a_sequences_own_tokens_is_seen,
        views_and_projections_give_the_same,
        seventy_thousand_sequences_work,
        wrong_calls_are_named,
    );
    tests!(suite, Needs::Large(DType::BF16); model_sizes_match_the_reference);
    tests!(suite, Needs::TensorCores; every_fp8_geometry_matches_the_reference, every_16_bit_geometry_matches_the_reference);
}

fn usual() -> (AttentionOptions, [Plan; 1]) {
    Default::default()
}

fn ragged_batches_match_the_reference(device: &Device, dtype: DType) {
    let (plain, (options, plans)) = (config(16, [2, 64], dtype), usual());
    for config in [plain, plain.with_fp8(0.03, 0.7)] {
        let mut case = Case::new(config, 3, &[0, 1, 15, 16, 17, 300], device);
        case.check(options, &plans);
        case.check(options.with_scale(0.4).with_window(20).with_soft_cap(5.0), &plans);
    }
}

fn every_plan_matches_the_reference(device: &Device) {
    let plans = [Plan::for_attention(device), vec![odd_plan(device)]].concat();
    Case::new(config(4, [1, 24], DType::F32), 2, &[700, 3], device).check(usual().0, &plans);
}

/// A head of 8 values has fewer lanes than most of these groups have heads.
fn every_group_size_matches_the_reference(device: &Device) {
    for (head_size, group) in [(8, 8), (32, 1), (32, 4), (32, 5), (32, 6), (32, 8), (64, 12)] {
        let mut case = Case::new(config(4, [2, head_size], DType::F32), group, &[70, 3], device);
        case.check(usual().0, &usual().1);
    }
}

fn fp8_scales_at_their_limits_match_the_reference(device: &Device) {
    for [keys, values] in [[1e-18, 1e-18], [1e-18, 0.1], [1e18, 0.1], [0.1, 1e18]] {
        let config = config(4, [1, tensor_core_head(device)], DType::F32).with_fp8(keys, values);
        Case::new(config, 4, &[70, 3], device).check(usual().0, &usual().1);
    }
}

/// A column of the values is zero for all tokens but one, so each weight is checked alone, however
/// small it is.
fn extreme_scores_match_the_reference(device: &Device) {
    let head_size = tensor_core_head(device);
    let (plain, (options, plans)) = (config(32, [1, head_size], DType::F32), usual());
    for config in [plain, plain.with_fp8(1.0, 1.0)] {
        let mut case = Case::new(config, 4, &[32], device);
        case.edit(|[keys, values]| {
            for (slot, (key, value)) in keys.iter_mut().zip(values).enumerate() {
                key[0] = (slot * 7 % 16) as f32 - 7.5;
                value.fill(0.0);
                value[slot % 32] = 3.0;
            }
        });
        let options = options.with_scale(1.0);
        let queries = |firsts: [f32; 4]| {
            let rows = firsts.map(|first| [vec![first], vec![0.0; head_size - 1]].concat());
            f32s(&rows, device).reshape([1, 4, head_size])
        };
        for firsts in [[0.1, 1.3, -2.7, 4.9], [0.0, 1e-30, 1e4, NAN]] {
            case.queries = queries(firsts);
            case.check(options, &plans);
        }

        // Scores of 100 and up all meet the cap, so larger ones are no harder to get right.
        let capped = options.with_soft_cap(5.0);
        case.queries = queries([200.0, -200.0, 200.0, -200.0]);
        let got = case.cache.attend(queries([INF, -INF, 1e30, -1e30]), &case.pages(), capped);
        assert_rows(got, case.want(capped), &format!("{config:?} capped"));
    }
}

/// Each way that the matrix units load a head and seat a group, in f32, whose bound is the tightest.
fn every_fp8_geometry_matches_the_reference(device: &Device) {
    let fp8 = |head_size| config(16, [2, head_size], DType::F32).with_fp8(0.02, 0.1);
    let (options, plans) = usual();
    for (head_size, group) in
        [(32, 1), (64, 12), (96, 3), (128, 5), (128, 16), (160, 2), (192, 4), (256, 8), (288, 2)]
    {
        let mut case = Case::new(fp8(head_size), group, &[700, 3, 0, 65], device);
        case.check(options, &plans);
        case.check(options.with_scale(3.0).with_window(100).with_soft_cap(30.0), &plans);
    }
    let most = hardware(device).expect("a GPU").cube_shape_near(1024).units;
    let every =
        [Plan::for_attention(device), vec![odd_plan(device), Plan::with_cube_dim(most / 2)]]
            .concat();
    Case::new(fp8(128), 4, &[5000, 17], device).check(options, &every);

    // Nothing cancels, and no sequence is split, so a bias in the roundings would add up.
    let mut case = Case::new(fp8(32), 1, &[vec![32_768], vec![1; 600]].concat(), device);
    case.edit(|[_, values]| values.iter_mut().flatten().for_each(|value| *value = value.abs()));
    case.check(options.with_scale(0.01), &plans);
}

/// As for FP8. Scores that lie far apart have weights beyond the range of f16.
fn every_16_bit_geometry_matches_the_reference(device: &Device) {
    let (options, plans) = usual();
    for dtype in [DType::BF16, DType::F16] {
        for (head_size, group) in [(32, 1), (64, 12), (96, 3), (128, 8), (256, 2)] {
            let mut case =
                Case::new(config(16, [2, head_size], dtype), group, &[300, 3, 0, 65], device);
            case.check(options, &plans);
            case.check(options.with_scale(3.0).with_window(100).with_soft_cap(30.0), &plans);
        }
        let mut case = Case::new(config(32, [1, 32], dtype), 4, &[32], device);
        case.edit(|[_, values]| {
            for (slot, value) in values.iter_mut().enumerate() {
                value.fill(0.0);
                value[slot % 32] = 60_000.0;
            }
        });
        case.check(options.with_scale(0.7), &plans);
    }
}

fn long_contexts_match_the_reference(device: &Device) {
    let (options, plans) = usual();
    let mut case = Case::new(config(16, [1, 16], DType::F32), 2, &[32_768, 0, 4097], device);
    case.check(options, &plans);
    case.check(options.with_window(4096), &plans);
}

/// The long sequence has many ranges, and the others one, wherever it is in the batch.
fn skewed_batches_match_the_reference(device: &Device) {
    for (row, rows) in [(0, 3), (20, 41), (139, 140)] {
        let mut lengths = cycled(&[5, 0, 70, 1], rows);
        lengths[row] = 5000;
        Case::new(config(16, [1, 8], DType::F32), 2, &lengths, device).check(usual().0, &usual().1);
    }
}

fn model_sizes_match_the_reference(device: &Device) {
    for (heads, group) in
        [([8, 128], 4), ([2, 128], 7), ([1, 128], 16), ([2, 256], 2), ([3, 96], 1)]
    {
        let plain = config(16, heads, DType::BF16);
        let (longest, plans) = if group == 4 {
            (32_768, Plan::for_attention(device))
        } else {
            (2000, usual().1.into())
        };
        Case::new(plain, group, &[longest, 1, 0, 500], device).check(usual().0, &plans);
        Case::new(plain.with_fp8(0.1, 0.1), group, &[100; 70], device).check(usual().0, &usual().1);
    }
}

/// Page 0, which no sequence has, and the slots after a sequence's end hold NaN.
fn nothing_but_a_sequences_own_tokens_is_seen(device: &Device) {
    for config in [
        config(4, [1, 24], DType::F32),
        config(4, [1, tensor_core_head(device)], DType::F32).with_fp8(0.1, 0.1),
        config(
            4,
            [1, 32],
            if device.supports_dtype(DType::BF16) { DType::BF16 } else { DType::F32 },
        ),
    ] {
        let mut case = Case::new(config, 2, &[22, 24, 8, 8, 4], device);
        let last = case.table[0][5] as usize * 4;
        case.edit(|held| {
            for slot in [0, 1, 2, 3, last + 2, last + 3] {
                held.iter_mut().for_each(|held| held[slot].fill(NAN));
            }
        });
        let past = case.cache.config().pages as i32;
        case.table[0][..4].copy_from_slice(&[-1, past, i32::MAX, i32::MIN]);
        (case.lengths[1], case.lengths[2]) = (i32::MAX, -5);
        case.table[3][..2].copy_from_slice(&[past, 1 << 30]);
        case.check(usual().0, &usual().1);

        // A sequence that does have NaN gets it, and its neighbours do not. In a value it spoils one column.
        case.table[4][0] = 0;
        let own = case.table[1][2] as usize * 4;
        case.edit(|[_, values]| values[own][5] = NAN);
        case.check(usual().0, &usual().1);
    }
}

fn views_and_projections_give_the_same(device: &Device) {
    let mut case = Case::new(config(4, [1, 24], DType::F32), 2, &[9, 40, 2], device);
    let (options, pages) = (usual().0, case.pages());
    let want = case.want(options);
    let rest = noise([3, 48], DType::F32, 4, device);
    let qkv = Tensor::cat(vec![case.queries.clone().reshape([3, 48]), rest], 1);
    let packed = case.cache.attend_packed(qkv.reshape([3, 1, 96]), &pages, options);
    assert_eq!(packed.dims(), [3, 1, 48]);
    assert_rows(packed, want.clone(), "packed");

    let turned = |tensor: Tensor<2, Int>| {
        Tensor::<2, Int>::from_data(tensor.transpose().into_data(), device).transpose()
    };
    let queries = Tensor::<3>::from_data(case.queries.clone().swap_dims(0, 1).into_data(), device);
    let pages = Pages::new(turned(pages.table), pages.lengths);
    assert_rows(case.cache.attend(queries.swap_dims(0, 1), &pages, options), want, "views");

    let none = Pages::new(Tensor::empty([0, 3], device), Tensor::empty([0], device));
    assert_eq!(
        case.cache.attend(Tensor::<3>::empty([0, 2, 24], device), &none, options).dims(),
        [0, 2, 24]
    );
}

/// Split and whole sequences side by side, with rows that end inside a block, and with a NaN.
fn quantised_results_are_those_of_two_ops(device: &Device, dtype: DType) {
    let cases: [(_, _, &[i32]); 4] = [
        ([2, 128], 4, &[1100]),
        ([2, 64], 3, &[300, 0, 5, 130]),
        ([1, 22], 7, &[600, 1]),
        ([1, 64], 2, &[9]),
    ];
    for (heads @ [kv_heads, head_size], group, lengths) in cases {
        let decoding = || Case::new(config(16, heads, dtype), group, lengths, device);
        let ragged = (lengths == [9]).then(|| decoding().with_queries(&[3]));
        for mut case in [decoding()].into_iter().chain(ragged) {
            let (pages, options, rows) = (case.pages(), usual().0, case.queries.dims()[0]);
            let queries = case.queries.clone().slice_fill([0..1, 1..2], NAN).flatten::<2>(1, 2);
            let qkv = Tensor::cat(
                vec![queries, noise([rows, 2 * kv_heads * head_size], dtype, 4, device)],
                1,
            );
            let want = quantize_fp8(case.cache.attend_packed(qkv.clone(), &pages, options));
            let got = case.cache.attend_packed_fp8(qkv, &pages, options);
            assert_eq!((got.dims(), got.dtype()), (want.dims(), dtype));
            assert_eq!(got.to_codes().unwrap(), want.to_codes().unwrap(), "{heads:?} {lengths:?}");
        }
    }
}

fn seventy_thousand_sequences_work(device: &Device) {
    let mut case = Case::new(config(1, [1, 2], DType::F32), 1, &cycled(&[1, 2, 0], 70_001), device);
    let plan = Plan::with_cube_dim(
        hardware(device).map_or(1, |hardware| hardware.cube_shape_near(1).units),
    );
    case.check(usual().0, &[plan]);
}

fn wrong_calls_are_named(device: &Device) {
    let mut case = Case::new(config(4, [2, 8], DType::F32), 1, &[1], device);
    let (options, pages) = (usual().0, case.pages());
    for (dims, options, words) in [
        ([1, 3, 8], options, "a multiple of the cache's 2"),
        ([1, 2, 4], options, "the cache's heads and dtype"),
        ([2, 2, 8], options, "a length for each of 2"),
        ([1, 2, 8], options.with_window(0), "invalid window"),
        ([1, 2, 8], options.with_scale(NAN), "invalid scale"),
        ([1, 2, 8], options.with_soft_cap(0.0), "invalid soft_cap"),
    ] {
        assert_panics(words, || {
            case.cache.attend(Tensor::<3>::zeros(dims, device), &pages, options)
        });
    }
    assert_panics("whole heads", || {
        case.cache.attend_packed(Tensor::<2>::zeros([1, 50], device), &pages, options)
    });
    case.check(options, &usual().1);
}
