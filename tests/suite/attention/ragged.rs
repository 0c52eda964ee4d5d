use super::{Case, config};
use crate::{
    layers::{assert_rows, noise},
    support::*,
};
use burn::tensor::{DType, Device, Tensor};
use burn_fused_ops::{AttentionOptions, Plan, ragged_attention};
use fused_ops_reference::{Scoring, attend};
use fused_ops_workspace::tensors::weights_of;

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype(
        "attention::ragged::every_plan_matches_the_reference",
        every_plan_matches_the_reference,
    );
    tests!(suite, Needs::Dtype(DType::F16); a_prefix_leaves_out_the_queries_tokens);
    tests!(suite, Needs::Nothing; bad_starts_touch_no_other_memory, wrong_calls_are_named);
}

/// There are 45 tokens, of which those past the last sequence's have no keys.
fn check(
    [heads, kv_heads]: [usize; 2],
    sizes @ [head_size, value_size]: [usize; 2],
    window: Option<usize>,
    dtype: DType,
    device: &Device,
) {
    let (tokens, starts) = (45, [0, 1, 1, 38, 43]);
    let values =
        noise([tokens, kv_heads, value_size + 8], dtype, 3, device).narrow(2, 8, value_size);
    let parts = [
        noise([tokens, heads, head_size], dtype, 1, device),
        noise([tokens, kv_heads, head_size], dtype, 2, device),
        values,
    ];
    let [queries, keys, values] = parts.clone().map(read);
    for plan in Plan::for_ragged_attention(tokens, sizes, dtype, device) {
        let scoring = Scoring {
            weights: weights_of(plan, dtype),
            ..Scoring::new((head_size as f32).sqrt().recip())
        };
        let head = |(row, query): (usize, &Vec<f32>)| {
            let (token, kv_head) = (row / heads, row % heads * kv_heads / heads);
            let run = starts
                .array_windows()
                .find(|&&[first, end]| (first..end).contains(&(token as i32)));
            let first = run
                .map_or(token + 1, |run| run[0] as usize)
                .max((token + 1).saturating_sub(window.unwrap_or(tokens)));
            let held =
                |token: usize| [&keys, &values].map(|rows| &rows[token * kv_heads + kv_head][..]);
            let (output, log) =
                attend(query, &Vec::from_iter((first..token + 1).map(held)), scoring);
            (output[..value_size].to_vec(), vec![log])
        };
        let (outputs, logs): (Vec<_>, Vec<_>) = queries.iter().enumerate().map(head).unzip();
        let mut options = AttentionOptions::default().with_plan(plan);
        options.window = window;
        let got = ragged_attention(parts.clone(), i32s(&starts, device), options);
        assert_rows(got.output, outputs, &format!("{sizes:?}, {plan}"));
        assert_rows(got.log_sum_exp, logs, &format!("{sizes:?}, {plan}"));
    }
}

fn every_plan_matches_the_reference(device: &Device, dtype: DType) {
    check([2, 2], [192, 128], None, dtype, device);
    check([4, 2], [64, 64], Some(9), dtype, device);
    check([3, 1], [7, 3], None, dtype, device);
}

fn a_prefix_leaves_out_the_queries_tokens(device: &Device) {
    let (config, options) =
        (config(16, [2, 64], DType::F16), AttentionOptions::default().with_prefix_only(true));
    Case::new(config, 2, &[1, 0, 40], device).check(options, &[Plan::default()]);
    let mut case = Case::new(config, 2, &[30, 9, 200], device).with_queries(&[30, 0, 41]);
    case.sinks = Some(vec![-INF; 4]);
    case.check_every_plan(options);
    case.check_every_plan(options.with_window(20));
}

/// Values of one show any weights that do not add up.
fn bad_starts_touch_no_other_memory(device: &Device) {
    let (heads, ones) =
        (noise([20, 1, 32], DType::F32, 1, device), Tensor::ones([20, 1, 32], device));
    let run = |starts: &[i32]| {
        read(
            ragged_attention(
                [heads.clone(), heads.clone(), ones.clone()],
                i32s(starts, device),
                Default::default(),
            )
            .output,
        )
        .concat()
    };
    assert!(run(&[i32::MIN, 5, i32::MAX]).iter().all(|value| (value - 1.0).abs() < 1e-5));
    assert!(run(&[7]).iter().all(|&value| value == 0.0));
    assert!(run(&[15, 3, 9, -2]).iter().all(|&value| value == 0.0 || (value - 1.0).abs() < 1e-5));
}

fn wrong_calls_are_named(device: &Device) {
    let run = |shapes: [[usize; 3]; 3]| {
        ragged_attention(
            shapes.map(|shape| Tensor::zeros(shape, device)),
            i32s(&[0, 1], device),
            Default::default(),
        )
    };
    assert_eq!(run([[0, 2, 4], [0, 1, 4], [0, 1, 2]]).output.dims(), [0, 2, 2]);
    assert_panics("values of 1 to the keys' 4", || run([[1, 2, 4], [1, 1, 4], [1, 1, 6]]));
    assert_panics("keys of [1, 1, 4]", || run([[1, 2, 4], [2, 1, 4], [1, 1, 4]]));
    assert_panics("query_heads", || run([[1, 3, 4], [1, 2, 4], [1, 2, 4]]));
    assert_panics("query_heads", || run([[1, 3, 4], [1, 0, 4], [1, 0, 4]]));
}
