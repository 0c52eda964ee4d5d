use super::*;
use burn::{module::Module, tensor::s};
use burn_fused_ops::{NormOptions, Plan, add_rms_norm, nn, rms_norm};
use fused_ops_reference::layers as reference;

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype("layers::norm::matches_the_reference", matches_the_reference);
    tests!(suite, Needs::Nothing;
        every_plan_matches_the_reference,
        views_match_the_reference,
        zero_and_70001_rows_work,
        the_module_loads_burns_records,
        wrong_tensors_panic_with_the_cause,
    );
    suite
        .for_each_dtype("layers::norm::a_transposed_input_is_copied", a_transposed_input_is_copied);
    tests!(suite, Needs::Dtype(DType::F16); f16_squares_do_not_overflow, the_weight_may_have_another_dtype);
    tests!(suite, Needs::Dtype(DType::BF16); the_sum_is_rounded_and_gemmas_gain_is_not);
}

/// Checks the plain norm and the fused add.
fn check<const D: usize>(input: impl Fn() -> Tensor<D>, weight: Tensor<1>, options: NormOptions) {
    let (rows, gains, context) =
        (read(input()), read(weight.clone()).remove(0), format!("{options:?}"));
    let normed = |rows: &[Vec<f32>]| {
        rows.iter()
            .map(|row| reference::rms_norm(row, &gains, options.epsilon, options.gemma))
            .collect::<Vec<_>>()
    };
    assert_rows(rms_norm(input(), weight.clone(), options), normed(&rows), &context);

    let dtype = input().dtype();
    let residual = noise(input().dims(), dtype, 9, &weight.device());
    let add = |(row, residual): (&Vec<f32>, Vec<f32>)| {
        rounded(row.iter().zip(residual).map(|(x, r)| x + r).collect(), dtype)
    };
    let sums: Vec<Vec<f32>> = rows.iter().zip(read(residual.clone())).map(add).collect();
    let fused = add_rms_norm(input(), residual, weight, options);
    assert!(read(fused.residual) == sums, "{context}");
    assert_rows(fused.output, normed(&sums), &context);
}

fn check_shape(
    shape @ [_, width]: [usize; 2],
    dtype: DType,
    options: NormOptions,
    device: &Device,
) {
    let input = noise(shape, dtype, 1, device);
    check(|| input.clone(), noise([width], dtype, 2, device), options);
}

fn matches_the_reference(device: &Device, dtype: DType) {
    for (turn, width) in WIDTHS.into_iter().enumerate() {
        check_shape([5, width], dtype, NormOptions::new(1e-6).with_gemma(turn % 2 == 1), device);
    }
}

fn every_plan_matches_the_reference(device: &Device) {
    for shape in [[37, 128], [3, 4096]] {
        for plan in Plan::for_norm(shape, device).into_iter().chain([odd_plan(device)]) {
            check_shape(shape, DType::F32, NormOptions::new(1e-5).with_plan(plan), device);
        }
    }
}

fn a_transposed_input_is_copied(device: &Device, dtype: DType) {
    let (columns, weight) = (noise([18, 3], dtype, 3, device), noise([18], dtype, 4, device));
    let (held, gains) = (read(columns.clone()), read(weight.clone()).remove(0));
    let want = (0..3).map(|row| {
        let row: Vec<f32> = held.iter().map(|column| column[row]).collect();
        reference::rms_norm(&row, &gains, 1e-6, false)
    });
    assert_rows(rms_norm(columns.transpose(), weight, 1e-6), want, "transposed");
}

fn views_match_the_reference(device: &Device) {
    // The heads of a packed projection, as a per-head query or key norm sees them.
    let base = || noise([3, 6, 128], DType::F32, 3, device);
    let views: [&dyn Fn() -> Tensor<3>; 4] = [
        &|| base().slice(s![.., 2..4, ..]),
        &|| base().swap_dims(0, 1),
        &|| base().slice(s![.., .., ..37]),
        &|| base().swap_dims(1, 2),
    ];
    for view in views {
        let (dims, rows) = (view().dims(), read(view()));
        let weight = noise([dims[2]], DType::F32, 4, device);
        let gains = read(weight.clone()).remove(0);
        assert_rows(
            rms_norm(view(), weight, 1e-6),
            rows.iter().map(|row| reference::rms_norm(row, &gains, 1e-6, false)),
            "a view",
        );
    }
    let whole = base();
    let before = read(whole.clone());
    check(
        || whole.clone().slice(s![.., 2..4, ..]),
        noise([128], DType::F32, 4, device),
        1e-6.into(),
    );
    assert_eq!(read(whole), before);
}

fn zero_and_70001_rows_work(device: &Device) {
    let weight = noise([8], DType::F32, 2, device);
    let empty = Tensor::<2>::empty([0, 8], (device, DType::F32));
    assert_eq!(
        add_rms_norm(empty.clone(), empty.clone(), weight.clone(), 1e-6).output.dims(),
        [0, 8]
    );
    assert_eq!(rms_norm(empty, weight, 1e-6).dims(), [0, 8]);
    // A cube a row, so that the grid has more than 65,535 of them.
    check_shape(
        [70_001, 8],
        DType::F32,
        NormOptions::new(1e-6).with_plan(odd_plan(device)),
        device,
    );
}

fn f16_squares_do_not_overflow(device: &Device) {
    let input = tensor(&[[300.0, -400.0].repeat(32)], DType::F16, device);
    let got = read(rms_norm(input, shaped(vec![1.0; 64], [64], DType::F16, device), 1e-6));
    assert_eq!(got, [rounded([0.8486, -1.1318].repeat(32), DType::F16)]);
}

fn the_weight_may_have_another_dtype(device: &Device) {
    let input = noise([3, 576], DType::F16, 1, device);
    check(|| input.clone(), noise([576], DType::F32, 2, device), 1e-6.into());
}

fn the_sum_is_rounded_and_gemmas_gain_is_not(device: &Device) {
    let row = |values: [f32; 4]| shaped(values.into(), [4], DType::BF16, device);
    let options = NormOptions::new(1e-6).with_gemma(true);
    let fused = add_rms_norm(
        row([3.0 / 256.0; 4]),
        row([1.0, 3.0, 5.0, 7.0]),
        row([3.0 / 1024.0; 4]),
        options,
    );
    assert_eq!(read(fused.residual), [[1.015625, 3.015625, 5.0, 7.0]]);
    assert_eq!(read(fused.output), [[227.0 / 1024.0, 0.660_156_25, 1.09375, 1.53125]]);
}

fn the_module_loads_burns_records(device: &Device) {
    let mut stock = burn::nn::RmsNormConfig::new(80).init(device);
    stock.gamma = stock.gamma.map(|_| noise([80], DType::F32, 5, device));
    let (input, gains) =
        (noise([2, 3, 80], DType::F32, 6, device), read(stock.gamma.val()).remove(0));
    let loaded = nn::RmsNormConfig::new(80).init(device).load_record(stock.clone().into_record());
    for ours in [loaded, stock.into()] {
        let want = read(input.clone())
            .into_iter()
            .map(|row| reference::rms_norm(&row, &gains, 1e-5, false));
        assert_rows(ours.forward(input.clone()), want, "the module");
    }
    let gemma = nn::RmsNormConfig::new(2).with_gemma(true).with_epsilon(0.0).init(device);
    let fused = gemma.forward_add(f32s(&[[1.0, -3.0]], device), f32s(&[[1.0, 1.0]], device));
    assert_rows(
        fused.output,
        [reference::rms_norm(&[2.0, -2.0], &[1.0; 2], 0.0, false)],
        "Gemma's first weight",
    );
}

fn wrong_tensors_panic_with_the_cause(device: &Device) {
    let (input, weight) = (
        |rows| noise([rows, 4], DType::F32, 1, device),
        |width| noise([width], DType::F32, 2, device),
    );
    assert_panics("rms_norm: wanted a weight of width 4, found 5", || {
        rms_norm(input(2), weight(5), 1e-6)
    });
    assert_panics("wanted a finite epsilon", || rms_norm(input(2), weight(4), -1.0));
    assert_panics("wanted a residual of [2, 4], found [3, 4]", || {
        add_rms_norm(input(2), input(3), weight(4), 1e-6)
    });
    assert_panics("wanted an output of [2, 4]", || {
        burn_fused_ops::rms_norm_into(input(1), input(2), weight(4), 1e-6)
    });
}
