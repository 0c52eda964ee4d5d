//! Sinks, the log-sum-exp, and the merge that uses it.

use super::{Case, config, tensor_core_head};
use crate::{layers::assert_rows, support::*};
use burn::tensor::{DType, Device, Tensor};
use burn_fused_ops::{Attended, AttentionOptions, Pages, merge_attention};
use fused_ops_reference::{
    Expected,
    bounds::{EPSILON, Format},
};

pub fn register(suite: &mut Suite) {
    suite
        .for_each_dtype("attention::sinks::an_empty_part_adds_nothing", an_empty_part_adds_nothing);
    tests!(suite, Needs::Nothing;
        sinks_match_the_reference,
        a_sink_joins_the_sum_once_however_keys_are_split,
        merged_halves_match_the_whole,
        wrong_parts_are_named,
    );
}

fn near(value: f32) -> Expected {
    Expected { value: value.into(), slack: 32.0 * EPSILON * f64::from(value.abs()) }
}

fn sinks_match_the_reference(device: &Device) {
    let plain = config(16, [1, tensor_core_head(device)], DType::F32);
    for config in [plain, plain.with_fp8(0.1, 0.1)] {
        let mut case = Case::new(config, 4, &[0, 1, 700], device);
        case.sinks = Some(vec![-INF, 0.0, 8.0, -100.0]);
        case.check(AttentionOptions::default(), &[Default::default()]);
    }
}

fn a_sink_joins_the_sum_once_however_keys_are_split(device: &Device) {
    for rows in [1, 9, 1100] {
        let lengths = [vec![4096], vec![0; rows - 1]].concat();
        let mut case = Case::new(config(64, [1, 4], DType::F32), 1, &lengths, device);
        case.edit(|[_, values]| values.iter_mut().for_each(|value| value.fill(3.0)));
        let (queries, sinks) =
            (case.queries.zeros_like(), Tensor::from_floats([4096f32.ln()], device));
        for plan in case.plans().into_iter().take(3) {
            let options = AttentionOptions::default().with_plan(plan);
            let got = case.cache.attend_with(
                queries.clone(),
                Some(sinks.clone()),
                &case.pages(),
                options,
            );
            assert_rows(got.output.narrow(0, 0, 1), [vec![near(1.5); 4]], "the output");
            assert_rows(
                got.log_sum_exp.narrow(0, 0, 1),
                [vec![near(8192f32.ln())]],
                "the log-sum-exp",
            );
        }
    }
}

fn merged_halves_match_the_whole(device: &Device) {
    let mut case = Case::new(config(4, [2, 24], DType::F32), 2, &[40, 9, 0], device);
    let (options, pages) = (AttentionOptions::default(), case.pages());
    let (want, logs) = case.want_with(options, Format::F32);
    let qkv = Tensor::cat(vec![case.queries.clone().reshape([3, 96]); 2], 1);
    let mut parts = Vec::new();
    for dropped in [0..4, 4..10] {
        let table = pages.table.clone().slice_fill([0..3, dropped], -1);
        parts.push(case.cache.attend_packed_with(
            qkv.clone(),
            None,
            &Pages::new(table, pages.lengths.clone()),
            options,
        ));
    }
    let merged = merge_attention(parts.remove(0), parts.remove(0));
    assert_rows(merged.output.reshape([12, 24]), want, "the output");
    assert_rows(merged.log_sum_exp.reshape([1, 12]), [logs], "the log-sum-exp");
}

fn an_empty_part_adds_nothing(device: &Device, dtype: DType) {
    let part = |values: [f32; 4], logs: [f32; 4]| {
        let output = tensor(&values.map(|value| [value; 8]), dtype, device).reshape([2, 2, 8]);
        Attended::<3>::new(output, f32s(&[logs], device).reshape([2, 2]))
    };
    let first = part([2.0, 2.0, NAN, NAN], [0.0, 0.0, -INF, -INF]);
    let merged =
        merge_attention(first, part([6.0, NAN, 7.0, NAN], [3f32.ln(), -INF, -500.0, -INF]));
    assert_rows(
        merged.output,
        [5.0, 2.0, 7.0, 0.0].map(|value| vec![near(value); 8]),
        "the output",
    );
    assert_rows(
        merged.log_sum_exp,
        [[4f32.ln(), 0.0], [-500.0, -INF]].map(|row| row.map(near).to_vec()),
        "the log-sum-exp",
    );
}

fn wrong_parts_are_named(device: &Device) {
    let part = |dims: [usize; 3], logs: [usize; 2]| {
        Attended::<3>::new(Tensor::zeros(dims, device), Tensor::zeros(logs, device))
    };
    assert_panics("an output of [2, 3, 8]", || {
        merge_attention(part([2, 3, 8], [2, 3]), part([2, 3, 4], [2, 3]))
    });
    assert_panics("a log-sum-exp for each head", || {
        merge_attention(part([2, 3, 8], [3, 2]), part([2, 3, 8], [3, 2]))
    });
    let mut case = Case::new(config(4, [1, 8], DType::F32), 2, &[1], device);
    let (sinks, pages) = (Some(Tensor::zeros([3], device)), case.pages());
    assert_panics("a sink for each of 2 heads", || {
        case.cache.attend_with(case.queries.clone(), sinks, &pages, Default::default())
    });
}
