//! A whole decode step of Llama 3 8B with random weights, on the host's clock with its read-back.

mod parts;
mod prompt;
mod stock;

use crate::{
    inputs::{DTYPE, random},
    recorder::{Case, Recorder},
    timing::step_time,
};
use anyhow::{Result, ensure};
use burn::tensor::{DType, Tensor};
use burn_fused_ops::{nn::RopeConfig, *};
use fused_ops_workspace::llama::*;

const MOST_ROWS: usize = 64;
const BATCHES: [usize; 3] = [1, 16, MOST_ROWS];
const CONTEXT: usize = 1024;
const STEPS: usize = 31;
/// With room for the steps that are timed.
const PAGES: usize = CONTEXT / PAGE_SIZE + 4;

fn shape() -> LlamaShape {
    let (layer, rope) = (LayerShape::like_llama3(4096), RopeConfig::new(128, prompt::LONGEST));
    LlamaShape { vocab: 128_256, layers: 32, layer, epsilon: 1e-5, is_tied: false, rope }
}

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let device = &recorder.device.clone();
    for (kinds, fp8) in [(&["bf16", "stock"][..], false), (&["fp8"], true)] {
        let name = |kind: &str, batch: usize| format!("decode {kind} batch={batch}");
        let cases =
            kinds.iter().flat_map(|&kind| BATCHES.map(|batch| (kind, batch, name(kind, batch))));
        let wanted = |(kind, _, name): &(&str, usize, String)| {
            recorder.wants_in(name, DTYPE) && (*kind != "stock" || recorder.compares())
        };
        let cases: Vec<_> = cases.filter(wanted).collect();
        let lone = Some(format!("decode {} 1 live of {MOST_ROWS}", kinds[0]));
        let lone = lone.filter(|name| recorder.wants_in(name, DTYPE));
        let prompts = prompt::wanted(recorder, fp8);
        if cases.is_empty() && lone.is_none() && prompts.is_empty() {
            continue;
        }
        let model = Llama::load(shape(), &RandomWeights::new(DTYPE, fp8, device), device)?;
        for (kind, batch, name) in cases {
            let case = match kind {
                "stock" => Case::new(name, stock::time(&model, batch)?, traffic(&model, batch)),
                _ => time_ours(recorder, name, &model, batch)?,
            };
            recorder.record(&case)?;
        }
        if let Some(name) = lone {
            let config = warmed_config(recorder, &model, MOST_ROWS)?;
            let micros = time_steps(&model, config, filled_caches(&model, MOST_ROWS)?, 1)?;
            recorder.record(&Case::new(name, micros, traffic(&model, 1)))?;
        }
        for (name, tokens) in prompts {
            let case = prompt::time(recorder, name, &model, tokens)?;
            recorder.record(&case)?;
        }
    }
    Ok(())
}

/// The weights but the embedding, and the cached keys and values.
fn traffic(model: &Llama, batch: usize) -> usize {
    let LlamaShape { vocab, layers, layer, .. } = model.shape;
    let weights: usize = layer.projections().iter().map(|[outputs, inputs]| outputs * inputs).sum();
    let cached = 2 * batch * CONTEXT * layer.kv_heads * layer.head_size * DTYPE.size();
    layers * (weights * if model.is_fp8() { 1 } else { DTYPE.size() } + cached)
        + vocab * layer.hidden * DTYPE.size()
}

fn request(seed: usize) -> Request {
    Request::default().with_temperature(0.8).with_top_k(50).with_top_p(0.95).with_seed(seed as u64)
}

fn warmed_config(recorder: &mut Recorder, model: &Llama, rows: usize) -> Result<DecoderConfig> {
    let sampler = SamplerConfig::new(model.shape.vocab, rows);
    let workload = Workload::new(DTYPE, rows, rows).with_slot_maps(true).with_sampler(sampler);
    let workload = workload.with_linear([model.shape.vocab, model.shape.layer.hidden]);
    recorder.warm_up_all(&model.shape.layer.describe(workload, model.is_fp8()))?;
    Ok(DecoderConfig::new(sampler, [PAGES, PAGE_SIZE]))
}

fn filled_caches(model: &Llama, rows: usize) -> Result<Vec<KvCache>> {
    let (device, layer) = (&model.embedding.device(), model.shape.layer);
    let (mut caches, slots) = (model.caches(rows * PAGES)?, rows * PAGES * PAGE_SIZE);
    let heads = random([slots, layer.kv_heads, layer.head_size], device);
    for cache in &mut caches {
        let slots = Tensor::arange(0..slots as i64, (device, DType::I32));
        cache.write(heads.clone(), heads.clone(), slots);
    }
    Ok(caches)
}

/// With the decoder's last `live` rows in use.
fn time_steps(
    model: &Llama,
    config: DecoderConfig,
    caches: Vec<KvCache>,
    live: usize,
) -> Result<f64> {
    let mut decoder = Decoder::new(model.clone(), caches, config, &model.embedding.device())?;
    ensure!(decoder.is_graph() != config.eager, "this device did not capture a graph");
    let rows = config.sampler.slots - live..config.sampler.slots;
    for row in rows.clone() {
        let pages = (row * PAGES..(row + 1) * PAGES).map(|page| page as u32).collect();
        decoder
            .start(row, &Sequence::new(row as u32, CONTEXT, pages).with_request(request(row)))?;
    }
    step_time(STEPS, || {
        let step = decoder.step()?;
        ensure!(
            step[rows.clone()].iter().all(|next| matches!(next, Next::Token(_))),
            "a row was flagged"
        );
        Ok(())
    })
}

fn time_ours(recorder: &mut Recorder, name: String, model: &Llama, batch: usize) -> Result<Case> {
    let config = warmed_config(recorder, model, batch)?;
    let mut caches = filled_caches(model, batch)?;
    let parts = parts::times(model, &mut caches, batch)?;
    let mut case =
        Case::new(name, time_steps(model, config, caches, batch)?, traffic(model, batch));
    let eager = config.with_eager(true).with_fewest_rows(batch);
    case.beside("eager", time_steps(model, eager, model.caches(batch * PAGES)?, batch)?);
    parts.into_iter().for_each(|(op, micros)| case.part(op, micros));
    Ok(case)
}
