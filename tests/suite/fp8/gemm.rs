use crate::{layers, support::*};
use burn::tensor::{DType, Device, Tensor};
use burn_fused_ops::{
    Fp8Activations, GemmOptions, Plan, nn::Fp8Linear, quantize_fp8, silu_and_mul_fp8,
};
use fused_ops_reference::{
    fp8::decode,
    gemm::{BLOCK, Operand, Values},
    inputs::noise,
};
use fused_ops_workspace::gemm::*;

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype(
        "fp8::gemm::every_plan_matches_the_reference",
        every_plan_matches_the_reference,
    );
    tests!(suite, Needs::Nothing;
        every_plan_is_exact_on_small_integers,
        every_plan_reads_every_code,
        the_worked_examples_hold,
        any_size_may_be_zero,
        seventy_thousand_rows_work,
        a_gated_layer_gives_the_codes_of_its_two_steps,
    );
    tests!(suite, Needs::ServerGpu; every_plan_holds_at_model_sizes, an_output_past_32_bits_is_whole, a_wide_gated_layer_does_too);
}

fn operands([tokens, outputs, inputs]: [usize; 3], values: Values) -> [Operand; 2] {
    [
        Operand::random([tokens, inputs], 1, values, 1),
        Operand::random([outputs, inputs], BLOCK, values, 2),
    ]
}

/// A product on the device.
struct Product {
    shape: [usize; 3],
    input: Fp8Activations<2>,
    layer: Fp8Linear,
    plans: Vec<Plan>,
}

impl Product {
    fn new([tokens, weights]: &[Operand; 2], bias: Option<&[f32]>, device: &Device) -> Self {
        let shape = [tokens.shape[0], weights.shape[0], weights.shape[1]];
        let (input, layer) =
            (input(tokens, device).unwrap(), layer(weights, bias, device).unwrap());
        Self { shape, input, layer, plans: Plan::for_gemm(shape, device) }
    }

    fn run(&self, plan: Plan, dtype: DType) -> Tensor<2> {
        self.layer.forward_with(
            self.input.clone(),
            GemmOptions::default().with_plan(plan).with_dtype(dtype),
        )
    }

    #[track_caller]
    fn assert_each_plan_gives(&self, want: &[Vec<f32>]) {
        for &plan in &self.plans {
            let got = read(self.run(plan, DType::F32)).concat();
            let same = |(got, want): (&f32, &f32)| got == want || got.is_nan() && want.is_nan();
            let wrong = got.iter().zip(want.iter().flatten()).position(|pair| !same(pair));
            assert_eq!(
                (wrong, got.len()),
                (None, want.len() * want[0].len()),
                "{:?}, {plan}",
                self.shape
            );
        }
    }
}

fn check(shape: [usize; 3], values: Values, dtype: DType, device: &Device) {
    let (operands, bias) = (operands(shape, values), noise(shape[1], 1.0, 3));
    let bias = (shape[0] % 4 != 3).then_some(&bias[..]);
    let samples = Samples::new(operands.each_ref(), bias, (1 << 25) / shape[2]);
    let product = Product::new(&operands, bias, device);
    for &plan in &product.plans {
        let outcome = samples.check(product.run(plan, dtype), precision_of(plan));
        outcome.unwrap_or_else(|fault| panic!("{shape:?} {dtype:?}, {plan}: {fault}"));
    }
}

fn every_plan_matches_the_reference(device: &Device, dtype: DType) {
    check([1, 128, 512], Values::Normal, dtype, device);
    check([3, 130, 576], Values::AnyCode, dtype, device);
    check([70, 201, 300], Values::Normal, dtype, device);
}

/// The first token is NaN, and the second so large that its products are infinite.
fn check_gated(
    [tokens, outputs, inputs]: [usize; 3],
    has_bias: bool,
    dtype: DType,
    device: &Device,
) {
    let bias = has_bias.then(|| layers::noise([outputs], dtype, 3, device));
    let layer =
        Fp8Linear::from_weight(layers::noise([outputs, inputs], dtype, 2, device), bias).unwrap();
    let size = |token: usize| [[NAN, 1e30].get(token).copied().unwrap_or(0.05)];
    let sizes = tensor(&Vec::from_iter((0..tokens).map(size)), dtype, device);
    let input = quantize_fp8(layers::noise([tokens, inputs], dtype, 1, device) * sizes);
    let (got, want) =
        (layer.forward_silu_and_mul(input.clone()), silu_and_mul_fp8(layer.forward(input)));
    assert_eq!((got.dims(), got.dtype()), ([tokens, outputs / 2], dtype));
    let [(codes, scales), (wanted_codes, wanted_scales)] =
        [got, want].map(|own| own.to_codes().unwrap());
    // The sign of NaN means nothing.
    let is_same = |(&got, &want): (&u8, &u8)| got == want || got & want & 0x7F == 0x7F;
    assert_eq!(codes.iter().zip(&wanted_codes).position(|pair| !is_same(pair)), None);
    assert_eq!(scales, wanted_scales);
}

fn a_gated_layer_gives_the_codes_of_its_two_steps(device: &Device) {
    check_gated([5, 256, 130], false, DType::F32, device);
    check_gated([3, 70, 40], true, DType::F32, device);
    let layer = Fp8Linear::from_weight(Tensor::ones([6, 4], device), None).unwrap();
    assert_eq!(layer.forward_silu_and_mul(Tensor::<2>::zeros([0, 4], device)).dims(), [0, 3]);
    let odd = Fp8Linear::from_weight(Tensor::ones([5, 4], device), None).unwrap();
    assert_panics("an even number of outputs", || {
        odd.forward_silu_and_mul(Tensor::<2>::ones([1, 4], device))
    });
}

/// Wide enough for Hopper to take one launch, with short tiles and with tall ones.
fn a_wide_gated_layer_does_too(device: &Device) {
    for (tokens, dtype) in [3, 13, 29, 37, 900]
        .map(|tokens| (tokens, DType::BF16))
        .into_iter()
        .chain([(5, DType::F32), (900, DType::F32)])
    {
        check_gated([tokens, 28_672, 1100], false, dtype, device);
    }
}

/// The reference's values, for operands whose sums need no rounding.
fn exact_product(operands: &[Operand; 2], bias: f32) -> Vec<Vec<f32>> {
    let precision = fused_ops_reference::gemm::Precision::Full;
    let element = |place| {
        fused_ops_reference::gemm::element(operands.each_ref(), place, bias, precision).value as f32
    };
    let row = |token| (0..operands[1].shape[0]).map(|output| element([token, output])).collect();
    (0..operands[0].shape[0]).map(row).collect()
}

fn every_plan_is_exact_on_small_integers(device: &Device) {
    for shape in [[1, 1, 1], [13, 33, 2400], [259, 390, 130]] {
        let operands = operands(shape, Values::Exact);
        Product::new(&operands, Some(&vec![3.0; shape[1]]), device)
            .assert_each_plan_gives(&exact_product(&operands, 3.0));
    }
}

/// Each row has one code, at a column of its own, and meets a row of ones.
fn every_plan_reads_every_code(device: &Device) {
    let diagonal = |height: usize| Operand {
        shape: [256, 256],
        codes: (0..256 * 256)
            .map(|index| if index % 257 == 0 { (index / 257) as u8 } else { 0 })
            .collect(),
        scales: vec![1.0; 256 / height * 2],
        height,
    };
    let ones =
        |height| Operand { shape: [1, 256], codes: vec![0x38; 256], scales: vec![1.0; 2], height };
    let values: Vec<f32> = (0..=255).map(|code| decode(code) as f32).collect();
    let column: Vec<Vec<f32>> = values.iter().map(|&value| vec![value]).collect();
    Product::new(&[ones(1), diagonal(BLOCK)], None, device).assert_each_plan_gives(&[values]);
    Product::new(&[diagonal(1), ones(BLOCK)], None, device).assert_each_plan_gives(&column);
}

fn the_worked_examples_hold(device: &Device) {
    let ones = |shape @ [rows, width]: [usize; 2], scales: &[f32], height| Operand {
        shape,
        codes: vec![0x38; rows * width],
        scales: scales.to_vec(),
        height,
    };
    // Read as fnuz, these bytes would be NaN, 0.5, 144 and 224.
    let codes = [vec![0x80, 0x38, 0x79, 0x7E], vec![0; 124]].concat();
    let operands = [ones([1, 128], &[1.0], 1), Operand { codes, ..ones([1, 128], &[1.0], BLOCK) }];
    Product::new(&operands, None, device).assert_each_plan_gives(&[vec![737.0]]);

    let operands =
        [ones([1, 256], &[1.0, 0.5], 1), ones([130, 256], &[0.75, 3.0, 5.0, 7.0], BLOCK)];
    let want = [vec![289.0; 128], vec![1089.0; 2]].concat();
    Product::new(&operands, Some(&[1.0; 130]), device).assert_each_plan_gives(&[want]);
}

fn any_size_may_be_zero(device: &Device) {
    for shape @ [tokens, outputs, _] in [[0, 5, 7], [3, 0, 7]] {
        let product = Product::new(&operands(shape, Values::Exact), None, device);
        assert_eq!(product.run(Plan::default(), DType::F32).dims(), [tokens, outputs]);
    }
    let layer = Product::new(&operands([1, 2, 0], Values::Exact), Some(&[1.0, 2.0]), device).layer;
    assert_eq!(
        read(layer.forward(Tensor::<2>::empty([3, 0], (device, DType::F32)))),
        [[1.0, 2.0]; 3]
    );
}

fn seventy_thousand_rows_work(device: &Device) {
    let operands = operands([70_001, 2, 8], Values::Exact);
    let mut product = Product::new(&operands, None, device);
    // The best guess, and the plan with a cube for each token.
    product.plans.retain({
        let best = product.plans[0];
        move |plan| *plan == best || plan.to_string().contains("tile=1x")
    });
    product.assert_each_plan_gives(&exact_product(&operands, 0.0));
}

/// Real values are checked against the reference, in a sample of elements if there are many. On small
/// integers, every element of each plan must then equal those of the last.
fn every_plan_holds_at_model_sizes(device: &Device) {
    for [outputs, inputs] in [[128, 512], [1536, 7168], [7168, 2048], [14_080, 16_384]] {
        for tokens in [1, 3, 5, 127, 128, 512, 1024, 4096] {
            let shape = [tokens, outputs, inputs];
            check(shape, Values::Normal, DType::BF16, device);

            let operands = operands(shape, Values::Exact);
            let product = Product::new(&operands, None, device);
            let plain =
                *product.plans.iter().find(|plan| plan.to_string().starts_with("plain")).unwrap();
            let want = product.run(plain, DType::F32);
            Samples::new(operands.each_ref(), None, 0)
                .check(want.clone(), precision_of(plain))
                .unwrap();
            for &plan in &product.plans {
                let same = product.run(plan, DType::F32).equal(want.clone()).all();
                assert!(same.into_scalar::<bool>(), "{shape:?}, {plan}");
            }
        }
    }
}

fn an_output_past_32_bits_is_whole(device: &Device) {
    let operands = operands([65_537, 65_536, 128], Values::Normal);
    let (product, samples) =
        (Product::new(&operands, None, device), Samples::new(operands.each_ref(), None, 0));
    for family in ["hopper", "tiles", "decode", "cooperative", "plain"] {
        if let Some(&plan) = product.plans.iter().find(|plan| plan.to_string().starts_with(family))
        {
            samples.check(product.run(plan, DType::BF16), precision_of(plan)).unwrap();
        }
    }
    device.memory_cleanup();
}
