use crate::{
    layers::{assert_rows, noise},
    support::*,
};
use burn::tensor::{DType, Device, Tensor};
use burn_fused_ops::{RoutingConfig, route};
use fused_ops_workspace::experts::router_of;

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype(
        "experts::routing::models_routers_match_the_reference",
        models_routers_match_the_reference,
    );
    tests!(suite, Needs::Nothing;
        a_group_ranks_by_its_best_two,
        ties_go_to_the_lower_id,
        a_row_of_nan_disturbs_no_other,
        infinite_logits_have_their_limits,
        settings_out_of_range_are_named,
    );
    tests!(suite, Needs::Dtype(DType::BF16); the_bias_keeps_its_precision);
}

/// It returns how many rows were far enough from a tie to be compared.
#[track_caller]
pub fn check<const D: usize>(
    logits: Tensor<D>,
    bias: Option<Tensor<1>>,
    config: RoutingConfig,
) -> usize {
    let (rows, got) = (read(logits.clone()), route(logits, bias.clone(), config));
    let bias = bias.map_or(vec![0.0; rows[0].len()], |bias| read(bias).concat());
    let (ids, mut compared) = (read_ints(got.ids), 0);
    for (token, (row, ids)) in rows.iter().zip(ids.chunks(config.top_k)).enumerate() {
        let want = router_of(config).choose(row, &bias);
        if !want.is_close {
            let context = format!("token {token} of {} experts, {config:?}", row.len());
            assert_eq!(Vec::from_iter(ids.iter().map(|&id| id as usize)), want.ids, "{context}");
            assert_rows(got.weights.clone().narrow(0, token, 1), [want.weights], &context);
            compared += 1;
        }
    }
    compared
}

fn models_routers_match_the_reference(device: &Device, dtype: DType) {
    let deepseek = RoutingConfig::new(8).with_sigmoid(true).with_groups([8, 4]).with_scale(2.5);
    let bias = noise([256], DType::F32, 2, device) * 0.05;
    assert!(check(noise([9, 256], dtype, 1, device), Some(bias), deepseek) >= 7);
    assert!(check(noise([9, 128], dtype, 1, device), None, RoutingConfig::new(8)) >= 7);
}

#[track_caller]
fn assert_routes(
    logits: Tensor<2>,
    bias: Option<&[f32]>,
    config: RoutingConfig,
    want: &[(i32, f32)],
) {
    let bias = bias.map(|bias| f32s(&[bias], &logits.device()).squeeze_dim(0));
    let got = route(logits, bias, config);
    let got = Vec::from_iter(read_ints(got.ids).into_iter().zip(read(got.weights).concat()));
    let is_close =
        |(got, want): (&(i32, f32), &(i32, f32))| got.0 == want.0 && (got.1 - want.1).abs() < 2e-6;
    assert!(got.len() == want.len() && got.iter().zip(want).all(is_close), "{got:?}, not {want:?}");
}

/// Ranking groups by their best would pick expert 0, as would masking the others with 0.
fn a_group_ranks_by_its_best_two(device: &Device) {
    let logits =
        [0.9f32, 0.1, 0.6, 0.6, 0.55, 0.7, 0.2, 0.3].map(|score| (score / (1.0 - score)).ln());
    let config = RoutingConfig::new(2).with_sigmoid(true).with_groups([4, 2]).with_scale(2.5);
    assert_routes(
        f32s(&[logits], device),
        Some(&[-1.0; 8]),
        config,
        &[(5, 1.346_154), (2, 1.153_846)],
    );
}

fn the_bias_keeps_its_precision(device: &Device) {
    let config = RoutingConfig::new(1).with_sigmoid(true).with_renormalize(false);
    assert_routes(
        tensor(&[[0.0; 4]], DType::BF16, device),
        Some(&[8.0, 8.01, 0.0, 0.0]),
        config,
        &[(1, 0.5)],
    );
}

fn ties_go_to_the_lower_id(device: &Device) {
    let (logits, config) = (f32s(&[[2.0, 1.0, 1.0, 0.0]], device), RoutingConfig::new(2));
    assert_routes(
        logits.clone(),
        None,
        config.with_renormalize(false),
        &[(0, 0.534_447), (1, 0.196_612)],
    );
    assert_routes(logits, None, config, &[(0, 0.731_059), (1, 0.268_941)]);
    let level = f32s(&[[0.0; 96]], device);
    assert_routes(level, None, config.with_groups([3, 1]), &[(0, 0.5), (1, 0.5)]);
}

fn a_row_of_nan_disturbs_no_other(device: &Device) {
    let sound = [1.0, 5.0, 2.0, 4.0, 3.0, 0.0];
    let rows = [sound, [NAN; 6], sound, [1.0, 2.0, 3.0, 4.0, 5.0, -NAN]];
    for config in
        [RoutingConfig::new(4), RoutingConfig::new(4).with_sigmoid(true).with_groups([3, 2])]
    {
        let (got, alone) =
            (route(f32s(&rows, device), None, config), route(f32s(&[sound], device), None, config));
        let (ids, weights) = (read_ints(got.ids), read(got.weights));
        let alone = (read_ints(alone.ids), read(alone.weights).concat());
        for (token, ids) in ids.chunks(4).enumerate() {
            if token % 2 == 0 {
                assert_eq!((ids.to_vec(), weights[token].clone()), alone);
            } else {
                assert!(
                    ids == [0, 1, 2, 3] && same(&weights[token], &[NAN; 4]),
                    "{ids:?} {weights:?}"
                );
            }
        }
    }
}

fn infinite_logits_have_their_limits(device: &Device) {
    let (config, row) = (RoutingConfig::new(2), |logits: [f32; 3]| f32s(&[logits], device));
    assert_routes(row([-INF, 1.0, INF]), None, config, &[(2, 1.0), (0, 0.0)]);
    assert_routes(
        row([-INF, 0.0, INF]),
        None,
        config.with_sigmoid(true),
        &[(2, 2.0 / 3.0), (1, 1.0 / 3.0)],
    );
    assert_routes(row([-INF; 3]), None, config.with_sigmoid(true), &[(0, 0.0), (1, 0.0)]);
    assert_routes(row([0.0; 3]), Some(&[-INF, -INF, 0.0]), config, &[(2, 0.5), (0, 0.5)]);
}

fn settings_out_of_range_are_named(device: &Device) {
    let config = RoutingConfig::new(2);
    assert_error(config.validate(1025), "experts: wanted 1 to 1024");
    assert_error(RoutingConfig::new(33).validate(64), "top_k: wanted 1 to 32");
    assert_error(config.with_groups([3, 1]).validate(8), "a divisor of 8");
    assert_error(config.with_groups([0, 0]).validate(8), "groups: wanted 1 to 32");
    assert_error(config.with_groups([4, 5]).validate(8), "kept groups");
    assert_error(config.with_groups([8, 1]).validate(8), "top_k: wanted 1 to 1");
    assert_error(config.with_scale(NAN).validate(8), "scale");
    let logits = Tensor::<2>::zeros([1, 4], device);
    assert_panics("a bias of 4", || route(logits, Some(Tensor::zeros([3], device)), config));
}
