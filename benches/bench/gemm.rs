//! The FP8 GEMM, on operands that are already quantised. The weights rotate.

use crate::{
    inputs::{DTYPE, sets_of},
    recorder::{Case, Recorder},
    timing::graph_time,
};
use anyhow::{Context, Result};
use burn::tensor::Device;
use burn_fused_ops::{GemmOptions, Plan, Workload, nn::Fp8Linear};
use fused_ops_reference::{
    gemm::{BLOCK, Operand, Values},
    inputs::noise,
};
use fused_ops_workspace::gemm::{Samples, input, layer, precision_of};
use std::cell::LazyCell;

const LAYERS: [[usize; 2]; 5] =
    [[7168, 7168], [8192, 8192], [7168, 16_384], [16_384, 7168], [14_080, 16_384]];
const TOKENS: [usize; 8] = [1, 4, 16, 128, 256, 1024, 4096, 16_384];

/// The plans that `--plans` times: the best guesses, and fewer where each takes long.
pub fn likely(plans: &[Plan], tokens: usize) -> Vec<Plan> {
    plans.iter().copied().take(if tokens > 256 { 6 } else { 22 }).collect()
}

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let device = &recorder.device.clone();
    for shape @ [outputs, inputs] in LAYERS {
        let weights = LazyCell::new(|| Weights::new(shape, device));
        for tokens in TOKENS {
            let name = |op: &str| format!("{op} {tokens}x{outputs}x{inputs}");
            let names = ["fp8_gemm+bias", "fp8_gemm", "fp8_gemm_portable"].map(name);
            if names.iter().any(|name| recorder.wants_in(name, DTYPE)) {
                time_cases(
                    recorder,
                    names,
                    tokens,
                    weights.as_ref().map_err(|error| anyhow::anyhow!("{error}"))?,
                )?;
            }
        }
    }
    Ok(())
}

struct Weights {
    operand: Operand,
    bias: Vec<f32>,
    /// With the bias, and without.
    sets: [Vec<Fp8Linear>; 2],
}

impl Weights {
    fn new(shape: [usize; 2], device: &Device) -> Result<Self> {
        let (operand, bias) =
            (Operand::random(shape, BLOCK, Values::Normal, 1), noise(shape[0], 1.0, 2));
        let sets = |bias| {
            sets_of(operand.codes.len(), || layer(&operand, bias, device))
                .into_iter()
                .collect::<Result<_>>()
        };
        Ok(Self { sets: [sets(Some(&bias))?, sets(None)?], operand, bias })
    }
}

fn time_cases(
    recorder: &mut Recorder,
    names: [String; 3],
    tokens: usize,
    weights: &Weights,
) -> Result<()> {
    let (device, [outputs, inputs]) = (&recorder.device.clone(), weights.operand.shape);
    let chosen =
        recorder.warm_up(&Workload::new(DTYPE, 1, tokens).with_fp8_linear([outputs, inputs]))?;
    let activations = Operand::random([tokens, inputs], 1, Values::Normal, 3);
    let input = &input(&activations, device)?;
    let plans = Plan::for_gemm([tokens, outputs, inputs], device);
    let op = |plan: Plan| {
        move |layer: &Fp8Linear| {
            layer.forward_with(
                input.clone(),
                GemmOptions::default().with_dtype(DTYPE).with_plan(plan),
            )
        }
    };
    let [biased, unbiased] = &weights.sets;
    let samples = [Some(&weights.bias[..]), None]
        .map(|bias| Samples::new([&activations, &weights.operand], bias, 0));
    let time = |plan: Plan| {
        samples[0]
            .check(op(plan)(&biased[0]), precision_of(plan))
            .with_context(|| format!("{}, {plan}", names[0]))?;
        graph_time(device, biased, op(plan))
    };
    let bytes = (tokens + outputs) * inputs + tokens * outputs * DTYPE.size();

    let usual = op(Plan::default());
    for (samples, sets) in samples.iter().zip(&weights.sets) {
        samples.check(usual(&sets[0]), precision_of(chosen)).context(names[0].clone())?;
    }
    let (with, without) =
        (graph_time(device, biased, usual)?, graph_time(device, unbiased, usual)?);
    let mut case = Case::new(names[0].clone(), with, bytes);
    case.time_plans(recorder.swept(likely(&plans, tokens)), time)?;
    recorder.record(&case)?;
    recorder.record(&Case::new(names[1].clone(), without, bytes))?;

    // The best guess of a device without Hopper's instruction, and then of one that cannot convert FP8.
    let is_portable =
        |plan: &&Plan| ["decode", "tiles"].iter().any(|name| plan.to_string().starts_with(name));
    let mut portable = plans.iter().filter(is_portable);
    if let (Some(&best), true) =
        (portable.clone().next(), [1, 16, 4096].contains(&tokens) && recorder.wants(&names[2]))
    {
        let mut case = Case::new(names[2].clone(), time(best)?, bytes);
        if let Some(&shifts) = portable.find(|plan| plan.to_string().contains("widen=shift")) {
            case.beside("by_shifts", time(shifts)?);
        }
        if let Some(&fp8) = plans.iter().find(|plan| plan.to_string().contains(" mma=fp8")) {
            case.beside("mma_fp8", time(fp8)?);
        }
        recorder.record(&case)?;
    }
    Ok(())
}
