//! An expert layer of Qwen3-30B-A3B, from router logits in f32 to the combined output.

use crate::{
    inputs::{DTYPE, check_rows, random, sets_of},
    recorder::{Case, Recorder},
    timing::graph_time,
};
use anyhow::{Context, Result};
use burn::tensor::{DType, Tensor};
use burn_fused_ops::{nn::Experts, *};
use fused_ops_reference::{self as reference, experts::mix};
use fused_ops_workspace::experts::{HostExpert, router_of, token_values};

const EXPERTS: usize = 128;
const TOP_K: usize = 8;
const HIDDEN: usize = 2048;
const INNER: usize = 768;

pub fn run(recorder: &mut Recorder) -> Result<()> {
    for (kind, is_fp8) in [("bfloat16", false), ("fp8", true)] {
        let mut cases =
            [1, 16, 64, 256, 4096].map(|tokens| (format!("moe {kind} {tokens}"), tokens)).to_vec();
        cases.retain(|(name, _)| recorder.wants_in(name, DTYPE));
        if cases.is_empty() {
            continue;
        }
        let weights = [[EXPERTS, 2 * INNER, HIDDEN], [EXPERTS, HIDDEN, INNER]]
            .map(|dims| random(dims, &recorder.device) / (dims[2] as f32).sqrt());
        let layer =
            Experts::new(weights[0].clone(), weights[1].clone(), RoutingConfig::new(TOP_K))?;
        let layer = if is_fp8 { layer.quantize()? } else { layer };
        cases
            .into_iter()
            .try_for_each(|(name, tokens)| time_case(recorder, name, tokens, &layer, &weights))?;
    }
    Ok(())
}

fn time_case(
    recorder: &mut Recorder,
    name: String,
    tokens: usize,
    layer: &Experts,
    weights: &[Tensor<3>; 2],
) -> Result<()> {
    let (device, config) = (&recorder.device.clone(), RoutingConfig::new(TOP_K));
    let inputs = |rows: usize| {
        (random([rows, HIDDEN], device), random([rows, EXPERTS], device).cast(DType::F32))
    };
    recorder.warm_up_with(tokens, |rows| {
        let (input, logits) = inputs(rows);
        layer.forward(input, logits)
    })?;
    // The tokens and the logits rotate, so each call reads other experts.
    let sets =
        sets_of(tokens * (HIDDEN * DTYPE.size() + EXPERTS * size_of::<f32>()), || inputs(tokens));

    let last = |tensor: Tensor<2>| tensor.narrow(0, tokens - 1, 1);
    let (input, logits) = sets[0].clone();
    let choice =
        router_of(config).choose(&last(logits.clone()).try_into_vec_as()?, &[0.0; EXPERTS]);
    let token = &token_values(last(input.clone()), layer.is_fp8())[0];
    let output = |id| {
        HostExpert::read(weights, id, layer.is_fp8()).forward(token, reference::Activation::Silu)
    };
    let terms = choice
        .ids
        .iter()
        .zip(&choice.weights)
        .map(|(&id, weight)| (weight.value as f32, output(id)));
    let want = mix(&Vec::from_iter(terms), HIDDEN);

    let mut ids: Vec<i32> = route(logits, None, config).ids.try_into_vec_as()?;
    ids.sort_unstable();
    ids.dedup();
    let bytes = ids.len() * 3 * HIDDEN * INNER * if layer.is_fp8() { 1 } else { DTYPE.size() };
    let time = |plan: Plan| {
        let forward = |(input, logits): &(Tensor<2>, Tensor<2>)| {
            let (routing, options) =
                (route(logits.clone(), None, config), ExpertsOptions::default());
            layer.forward_routed(input.clone(), routing, options.with_plan(plan))
        };
        check_rows(&last(forward(&sets[0])), [want.clone()].into_iter())
            .with_context(|| format!("{name}, {plan}"))?;
        graph_time(device, &sets, forward)
    };
    let mut case =
        Case::new(name.clone(), time(Plan::default())?, bytes + 2 * tokens * HIDDEN * DTYPE.size());
    case.time_plans(recorder.swept(layer.plans(tokens, DTYPE, device)), time)?;
    recorder.record(&case)
}
