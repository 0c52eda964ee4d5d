use super::draw::*;
use crate::{layers::assert_rows, linear, support::*};
use burn::tensor::Device;
use burn_fused_ops::{
    Fp8Activations, GemmOptions, LinearOptions, Plan, batched_linear, linear_with, quantize_fp8,
};
use fused_ops_reference::{
    gemm::{self as reference, BLOCK, Operand, Values},
    inputs::noise,
};
use fused_ops_workspace::gemm::{input, layer, precision_of};
use rand::RngExt;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; the_gemm_holds_on_codes, the_gemm_holds_on_quantised_views, linear_holds, batched_linear_holds);
}

fn linear_holds(device: &Device) {
    for_each_draw(device, |draw| {
        let (shape @ [batch, length, inputs], outputs) = (draw.shape(700), draw.size(200));
        let ((tokens, input), (weights, weight)) =
            (draw.tensor(shape), draw.tensor([1, outputs, inputs]));
        let (biases, bias) =
            draw.rng.random::<bool>().then(|| draw.tensor([1, 1, outputs])).unzip();
        let plan =
            draw.plan(Plan::for_linear([batch * length, outputs, inputs], draw.dtype, device));
        let (weight, bias) = (weight.squeeze_dim(0), bias.map(|bias| bias.squeeze_dims(&[0, 1])));
        let got = linear_with(input, weight, bias, LinearOptions::default().with_plan(plan));
        let want = linear::want(&tokens, &weights, biases.as_ref().map(|biases| &biases[0][..]));
        assert_rows(got, want, &format!("{shape:?} to {outputs}, {plan}, {}", draw.context()));
    });
}

fn batched_linear_holds(device: &Device) {
    for_each_draw(device, |draw| {
        let (tokens, dims @ [heads, outputs, inputs]) =
            (draw.size(40), [draw.size(5), draw.size(70), draw.size(200)]);
        let ((rows, input), (weights, weight)) =
            (draw.tensor([tokens, heads, inputs]), draw.tensor(dims));
        let plan = draw.plan(Plan::for_batched_linear(tokens, dims, draw.dtype, device));
        let got = batched_linear(input, weight, LinearOptions::default().with_plan(plan));
        let head =
            |(row, head): (usize, &[Vec<f32>])| linear::want(&rows[row..=row], head, None).concat();
        let want = (0..rows.len()).zip(weights.chunks(outputs).cycle()).map(head);
        assert_rows(got, want, &format!("{tokens} by {dims:?}, {plan}, {}", draw.context()));
    });
}

fn the_gemm_holds_on_codes(device: &Device) {
    for_each_draw(device, |draw| {
        for values in [Values::Normal, Values::AnyCode] {
            let shape = [draw.size(256), draw.size(2048)];
            let tokens = Operand::random(shape, 1, values, draw.rng.random());
            check(draw, input(&tokens, device).unwrap(), &tokens, values);
        }
    });
}

/// The reference takes the codes that the device made, which `quantising_holds` checks. A NaN among
/// them must spoil its own token alone.
fn the_gemm_holds_on_quantised_views(device: &Device) {
    for_each_draw(device, |draw| {
        let shape @ [batch, length, width] = draw.shape(1000);
        let input = quantize_fp8(draw.tensor(shape).1);
        let (codes, scales) = input.to_codes().unwrap();
        let tokens = Operand { shape: [batch * length, width], codes, scales, height: 1 };
        check(draw, input, &tokens, Values::Normal);
    });
}

/// Multiplies `input`, which holds `tokens`, by drawn weights: in the first plan, and in a drawn one.
fn check<const D: usize>(
    draw: &mut Draw,
    input: Fp8Activations<D>,
    tokens: &Operand,
    values: Values,
) {
    let ([rows, inputs], outputs) = (tokens.shape, draw.size(512));
    let weights = Operand::random([outputs, inputs], BLOCK, values, draw.rng.random());
    let bias = draw.rng.random_ratio(3, 4).then(|| noise(outputs, 1.0, draw.seed));
    let layer = layer(&weights, bias.as_deref(), draw.device).unwrap();
    let plans = Plan::for_gemm([rows, outputs, inputs], draw.device);
    for plan in [plans[0], draw.plan(plans)] {
        let precision = precision_of(plan);
        let element = |token, output| {
            let bias = bias.as_ref().map_or(0.0, |bias| bias[output]);
            reference::element([tokens, &weights], [token, output], bias, precision)
        };
        let want =
            (0..rows).map(|token| (0..outputs).map(|output| element(token, output)).collect());
        let options = GemmOptions::default().with_plan(plan).with_dtype(draw.dtype);
        let context = format!("{inputs} inputs, {plan}, {}", draw.context());
        assert_rows(layer.forward_with(input.clone(), options), want, &context);
    }
}
