//! A forward and a backward pass through one op, beside the same in stock Burn.

use crate::{
    inputs::{DTYPE, random},
    recorder::{Case, Recorder},
    timing::queued_time,
};
use anyhow::{Result, ensure};
use burn::{
    module::Param,
    tensor::{DType, Int, Tensor, activation},
};
use burn_fused_ops::*;

const TOKENS: usize = 16_384;

pub fn run(recorder: &mut Recorder) -> Result<()> {
    if !recorder.device.supports_dtype(DTYPE) {
        return Ok(());
    }
    let device = &recorder.device.clone().autodiff();
    let weight = random([4096], device).require_grad();
    let stock_norm = burn::nn::RmsNorm { gamma: Param::from_tensor(weight.clone()), epsilon: 1e-6 };
    let norm = |input| rms_norm(input, weight.clone(), 1e-6);
    time(recorder, "rms_norm", [TOKENS, 4096], norm, |input| stock_norm.forward(input))?;

    let stock_gate = |input: Tensor<2>| {
        activation::silu(input.clone().narrow(1, 0, 14_336)) * input.narrow(1, 14_336, 14_336)
    };
    time(recorder, "silu_and_mul", [4096, 28_672], silu_and_mul, stock_gate)?;

    let rope = nn::RopeConfig::new(128, TOKENS).init(device)?;
    let positions = Tensor::<1, Int>::arange(0..TOKENS as i64, (device, DType::I32));
    let halves = |heads: Tensor<3>| [0, 64].map(|first| heads.clone().narrow(2, first, 64));
    let [cosines, sines] = halves(rope.table().cast(DTYPE).unsqueeze_dim(1));
    let rotate = |input: Tensor<2>| {
        rope.forward_queries(input.reshape([TOKENS, 32, 128]), positions.clone()).flatten(1, 2)
    };
    time(recorder, "rope", [TOKENS, 4096], rotate, |input| {
        let [left, right] = halves(input.reshape([TOKENS, 32, 128]));
        let first = left.clone() * cosines.clone() - right.clone() * sines.clone();
        Tensor::cat(vec![first, right * cosines.clone() + left * sines.clone()], 2).flatten(1, 2)
    })?;

    let unit = Temperature::new(&[1.0], device)?;
    time(
        recorder,
        "softmax",
        [TOKENS, 4096],
        |input| softmax(input, &unit),
        |input| activation::softmax(input, 1),
    )
}

/// The loss is a weighted sum, which both sides pay for.
fn time(
    recorder: &mut Recorder,
    op: &str,
    shape @ [rows, width]: [usize; 2],
    ours: impl Fn(Tensor<2>) -> Tensor<2>,
    stock: impl Fn(Tensor<2>) -> Tensor<2>,
) -> Result<()> {
    let (name, device) =
        (format!("train {op} bfloat16 {rows}x{width}"), &recorder.device.clone().autodiff());
    if !recorder.wants(&name) {
        return Ok(());
    }
    let input = random(shape, device).require_grad();
    let upstream = random(ours(input.clone()).dims(), device);
    let gradient = |op: &dyn Fn(Tensor<2>) -> Tensor<2>| {
        let gradients = (op(input.clone()) * upstream.clone()).sum().backward();
        input.grad(&gradients).expect("a tracked input")
    };
    // Stock Burn rounds to bf16 at each of its steps.
    let [got, want] = [gradient(&ours), gradient(&stock)].map(|gradient| gradient.cast(DType::F32));
    let [error, size] =
        [got - want.clone(), want].map(|values| values.abs().mean().into_scalar::<f32>());
    ensure!(error < 0.05 * size, "{name}: the gradients differ by {error}, of {size}");

    let mut case =
        Case::new(name, queued_time(device, || gradient(&ours))?, 5 * rows * width * DTYPE.size());
    case.beside("burn", queued_time(device, || gradient(&stock))?);
    recorder.record(&case)
}
