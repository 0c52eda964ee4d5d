//! Projections in bf16, at the sizes of Llama 3 8B. The weights rotate.

use crate::{
    gemm::likely,
    inputs::{DTYPE, random, sets_of},
    recorder::{Case, Recorder},
    timing::graph_time,
};
use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Tensor, TensorData};
use burn_fused_ops::{LinearOptions, Plan, Workload, linear_with};
use fused_ops_reference::linear;
use fused_ops_workspace::{layer_shape::LayerShape, tensors::format_of};

const TOKENS: [usize; 6] = [1, 4, 16, 64, 256, 4096];
const HEAD: [usize; 2] = [128_256, 4096];
/// The tokens that are checked, and as many outputs of each.
const SAMPLED: usize = 12;

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let layers = LayerShape::like_llama3(4096).projections();
    let cases = layers.into_iter().flat_map(|dims| TOKENS.map(|tokens| (tokens, dims)));
    cases
        .chain([1, 16, 64].map(|tokens| (tokens, HEAD)))
        .try_for_each(|(tokens, dims)| time_case(recorder, tokens, dims))
}

/// Some evenly spaced indices along `axis`, with the first and the last.
fn sampled(tensor: Tensor<2>, axis: usize) -> Tensor<2> {
    let (last, device) = (tensor.dims()[axis] - 1, tensor.device());
    let picks = (0..SAMPLED).map(|step| (step * last / (SAMPLED - 1)) as i32).collect();
    tensor.select(axis, Tensor::from_data(TensorData::new(picks, [SAMPLED]), (&device, DType::I32)))
}

fn time_case(
    recorder: &mut Recorder,
    tokens: usize,
    dims @ [outputs, inputs]: [usize; 2],
) -> Result<()> {
    let name = format!("linear bfloat16 {tokens}x{outputs}x{inputs}");
    if !recorder.wants_in(&name, DTYPE) {
        return Ok(());
    }
    let device = &recorder.device.clone();
    recorder.warm_up(&Workload::new(DTYPE, 1, tokens).with_linear(dims))?;
    let input = random([tokens, inputs], device);
    let sets = sets_of(outputs * inputs * DTYPE.size(), || random(dims, device));
    let rows = |matrix: &Tensor<2>| sampled(matrix.clone(), 0).try_into_vec_as::<f32>();
    let (left, right) = (rows(&input)?, rows(&sets[0])?);
    let want: Vec<_> = left
        .chunks(inputs)
        .flat_map(|token| right.chunks(inputs).map(|weights| linear(token, weights, 0.0)))
        .collect();

    let time = |plan: Plan| {
        let options = LinearOptions::default().with_plan(plan);
        let op = |weight: &Tensor<2>| linear_with(input.clone(), weight.clone(), None, options);
        for (got, want) in rows(&sampled(op(&sets[0]), 1))?.into_iter().zip(&want) {
            ensure!(want.admits(got, format_of(DTYPE)), "{name}, {plan}: {got:e} is not {want:?}");
        }
        graph_time(device, &sets, op).with_context(|| format!("{name}, {plan}"))
    };
    let bytes = ((tokens + outputs) * inputs + tokens * outputs) * DTYPE.size();
    let mut case = Case::new(name.clone(), time(Plan::default())?, bytes);
    let plans = Plan::for_linear([tokens, outputs, inputs], DTYPE, device);
    case.time_plans(recorder.swept(likely(&plans, tokens)), time)?;
    recorder.record(&case)
}
