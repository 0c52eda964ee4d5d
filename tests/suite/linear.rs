use crate::{
    layers::{assert_rows, noise},
    support::*,
};
use burn::{
    module::Module,
    nn::LinearLayout,
    tensor::{DType, Device, Tensor},
};
use burn_fused_ops::{Activation, LinearOptions, Plan, gated_linear, linear, linear_with, nn};
use fused_ops_reference::{self as reference, Expected};

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype(
        "linear::every_plan_matches_the_reference",
        every_plan_matches_the_reference,
    );
    suite.for_each_dtype(
        "linear::extreme_values_stay_in_their_rows",
        extreme_values_stay_in_their_rows,
    );
    suite.for_each_dtype("linear::every_plan_gates", every_plan_gates);
    tests!(suite, Needs::Nothing; a_layer_activates_with_or_without_a_bias, empty_sides_work, wrong_calls_are_named, burns_records_load);
    tests!(suite, Needs::Matmul; tracked_tensors_have_gradients);
    tests!(suite, Needs::Large(DType::BF16); many_tiles_match_the_reference);
}

pub fn want(input: &[Vec<f32>], weight: &[Vec<f32>], bias: Option<&[f32]>) -> Vec<Vec<Expected>> {
    let element = |token: &[f32], output: usize| {
        reference::linear(token, &weight[output], bias.map_or(0.0, |bias| bias[output]))
    };
    input
        .iter()
        .map(|token| (0..weight.len()).map(|output| element(token, output)).collect())
        .collect()
}

fn check_plans(
    shape @ [tokens, outputs, inputs]: [usize; 3],
    has_bias: bool,
    dtype: DType,
    device: &Device,
) {
    let (input, weight) =
        (noise([tokens, inputs], dtype, 1, device), noise([outputs, inputs], dtype, 2, device));
    let bias = has_bias.then(|| noise([outputs], dtype, 3, device));
    let biases = bias.clone().map(|bias| read(bias).concat());
    let want = want(&read(input.clone()), &read(weight.clone()), biases.as_deref());
    for plan in Plan::for_linear(shape, dtype, device) {
        let options = LinearOptions::default().with_plan(plan);
        let got = linear_with(input.clone(), weight.clone(), bias.clone(), options);
        assert_rows(got, want.clone(), &format!("{shape:?}, {plan}"));
    }
}

/// The rows end within a block, and no tile is full.
fn every_plan_matches_the_reference(device: &Device, dtype: DType) {
    check_plans([19, 40, 328], true, dtype, device);
}

fn want_gated(both: Vec<Vec<Expected>>, activation: reference::Activation) -> Vec<Vec<Expected>> {
    let of_row = |row: Vec<Expected>| {
        let (gates, ups) = row.split_at(row.len() / 2);
        gates.iter().zip(ups).map(|(&gate, &up)| activation.gated(gate, up)).collect()
    };
    both.into_iter().map(of_row).collect()
}

fn check_gated_plans(shape @ [tokens, rows, inputs]: [usize; 3], dtype: DType, device: &Device) {
    let (input, weight) =
        (noise([tokens, inputs], dtype, 1, device), noise([rows, inputs], dtype, 2, device));
    let both = want(&read(input.clone()), &read(weight.clone()), None);
    let want = want_gated(both, reference::Activation::Silu);
    for plan in Plan::for_linear(shape, dtype, device) {
        let options = LinearOptions::default().with_plan(plan);
        let got = gated_linear(input.clone(), weight.clone(), Activation::SiluAndMul, options);
        assert_rows(got, want.clone(), &format!("gated {shape:?}, {plan}"));
    }
}

fn every_plan_gates(device: &Device, dtype: DType) {
    check_gated_plans([19, 2 * 37, 136], dtype, device);
}

fn a_layer_activates_with_or_without_a_bias(device: &Device) {
    let (input, weight) =
        (noise([3, 24], DType::F32, 1, device), noise([10, 24], DType::F32, 2, device));
    for bias in [None, Some(noise([10], DType::F32, 3, device))] {
        let biases = bias.clone().map(|bias| read(bias).concat());
        let both = want(&read(input.clone()), &read(weight.clone()), biases.as_deref());
        let layer = nn::Linear::from_weight(weight.clone(), bias);
        let got = layer.forward_activated(input.clone(), Activation::GeluTanhAndMul);
        assert_rows(got, want_gated(both, reference::Activation::GeluTanh), "a gated layer");
    }
}

/// More tiles than processors, more blocks than stages, and rows that cannot be stored in bulk.
fn many_tiles_match_the_reference(device: &Device) {
    check_plans([1100, 4104, 128], false, DType::BF16, device);
    check_plans([130, 261, 4608], true, DType::BF16, device);
    check_gated_plans([300, 2 * 1000, 1216], DType::BF16, device);
    check_gated_plans([13, 2 * 9000, 448], DType::BF16, device);
}

/// With the smallest subnormal of f16, which MI200's matrix cores would flush.
fn extreme_values_stay_in_their_rows(device: &Device, dtype: DType) {
    let row = |first: f32, rest: f32| [vec![first], vec![rest; 63]].concat();
    let input = [row(1024.0, 0.0), row(NAN, 1.0), row(INF, 1.0), row(0.5, 0.25)];
    let weight = [row(2f32.powi(-24), 0.0), row(-1.0, 2.0), row(0.0, 1.0)];
    let got = linear(tensor(&input, dtype, device), tensor(&weight, dtype, device), None);
    assert_rows(got, want(&input, &weight, None), "extremes");
}

fn empty_sides_work(device: &Device) {
    let zeros = |shape: [usize; 2]| Tensor::<2>::zeros(shape, device);
    assert_eq!(linear(zeros([0, 4]), zeros([3, 4]), None).dims(), [0, 3]);
    assert_eq!(linear(zeros([2, 4]), zeros([0, 4]), None).dims(), [2, 0]);
    let gated =
        |input, weight| gated_linear(input, weight, Activation::SiluAndMul, Default::default());
    assert_eq!(gated(zeros([0, 4]), zeros([6, 4])).dims(), [0, 3]);
    assert_eq!(read(gated(zeros([1, 0]), zeros([4, 0]))), [[0.0; 2]]);
    let bias = Tensor::from_floats([1.0, 2.0], device);
    assert_eq!(read(linear(zeros([2, 0]), zeros([2, 0]), Some(bias))), [[1.0, 2.0]; 2]);
}

fn wrong_calls_are_named(device: &Device) {
    let zeros = |shape: [usize; 2]| Tensor::<2>::zeros(shape, device);
    assert_panics("an input of width 4", || linear(zeros([1, 3]), zeros([3, 4]), None));
    assert_panics("a weight in F32", || {
        linear(zeros([1, 4]), zeros([3, 4]).cast(DType::F16), None)
    });
    assert_panics("a bias of 3", || {
        linear(zeros([1, 4]), zeros([3, 4]), Some(Tensor::zeros([4], device)))
    });
    let gated = |rows, activation| {
        gated_linear(zeros([1, 4]), zeros([rows, 4]), activation, Default::default())
    };
    assert_panics("an even number of rows", || gated(3, Activation::SiluAndMul));
    assert_panics("a gated activation", || gated(4, Activation::GeluQuick));
    assert_panics("at most 1048576 inputs", || {
        linear(zeros([0, 1 << 21]), zeros([0, 1 << 21]), None)
    });
}

fn burns_records_load(device: &Device) {
    let input = noise([3, 24], DType::F32, 1, device);
    for layout in [LinearLayout::Row, LinearLayout::Col] {
        let stock = burn::nn::LinearConfig::new(24, 10).with_layout(layout).init(device);
        let bias = read(stock.bias.as_ref().unwrap().val()).concat();
        let want = want(&read(input.clone()), &read(stock.weight.val().transpose()), Some(&bias));

        let fresh = || nn::LinearConfig::new(24, 10).with_layout(layout).init(device);
        let loaded = fresh().load_record(stock.clone().into_record());
        let saved_again = fresh().load_record(loaded.clone().into_record());
        for layer in [loaded, saved_again, stock.into()] {
            assert_rows(layer.forward(input.clone()), want.clone(), &format!("{layout:?}"));
            // Otherwise every call would copy it.
            assert!(has_adjacent_columns(layer.weight.val().transpose()).unwrap_or(true));
        }
    }
}

fn tracked_tensors_have_gradients(device: &Device) {
    let device = &device.clone().autodiff();
    let layer = nn::LinearConfig::new(2, 3).init(device);
    let gradients = layer.forward(f32s(&[[1.0, 2.0], [3.0, 4.0]], device)).sum().backward();
    assert_eq!(read(layer.weight.grad(&gradients).unwrap()), [[4.0; 3], [6.0; 3]]);
    assert_eq!(read(layer.bias.unwrap().grad(&gradients).unwrap()), [[2.0; 3]]);
}
