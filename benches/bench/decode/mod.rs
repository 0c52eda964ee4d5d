//! A whole decode step of Llama 3 8B with random weights, on the host's clock with its read-back.

mod parts;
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

const BATCHES: [usize; 3] = [1, 16, 64];
const CONTEXT: usize = 1024;
/// With room for the steps that are timed.
const PAGES: usize = CONTEXT / PAGE_SIZE + 4;

fn shape() -> LlamaShape {
    let (layer, rope) = (LayerShape::like_llama3(4096), RopeConfig::new(128, PAGES * PAGE_SIZE));
    LlamaShape { vocab: 128_256, layers: 32, layer, epsilon: 1e-5, is_tied: false, rope }
}

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let device = &recorder.device.clone();
    for (kinds, fp8) in [(&["bf16", "stock"][..], false), (&["fp8"], true)] {
        let cases = kinds.iter().flat_map(|kind| {
            BATCHES.map(|batch| (*kind, batch, format!("decode {kind} batch={batch}")))
        });
        let wanted = |(kind, _, name): &(&str, usize, String)| {
            recorder.wants_in(name, DTYPE) && (*kind != "stock" || recorder.compares())
        };
        let cases: Vec<_> = cases.filter(wanted).collect();
        if cases.is_empty() {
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

fn time_ours(recorder: &mut Recorder, name: String, model: &Llama, batch: usize) -> Result<Case> {
    let (device, LlamaShape { vocab, layer, .. }) = (&recorder.device.clone(), model.shape);
    let sampler = SamplerConfig::new(vocab, batch);
    let workload = Workload::new(DTYPE, batch, batch).with_slot_maps(true).with_sampler(sampler);
    recorder.warm_up_all(&layer.describe(workload, model.is_fp8()))?;

    let (mut caches, slots) = (model.caches(batch * PAGES)?, batch * PAGES * PAGE_SIZE);
    let heads = random([slots, layer.kv_heads, layer.head_size], device);
    for cache in &mut caches {
        cache.write(
            heads.clone(),
            heads.clone(),
            Tensor::arange(0..slots as i64, (device, DType::I32)),
        );
    }
    let parts = parts::times(model, &mut caches, batch)?;

    let config = DecoderConfig::new(sampler, [PAGES, PAGE_SIZE]);
    let time = |config: DecoderConfig, caches: Vec<KvCache>| {
        let mut decoder = Decoder::new(model.clone(), caches, config, device)?;
        ensure!(decoder.is_graph() != config.eager, "this device did not capture a graph");
        for row in 0..batch {
            let pages = (row * PAGES..(row + 1) * PAGES).map(|page| page as u32).collect();
            decoder.start(
                row,
                &Sequence::new(row as u32, CONTEXT, pages).with_request(request(row)),
            )?;
        }
        step_time(|| {
            ensure!(
                decoder.step()?.iter().all(|next| matches!(next, Next::Token(_))),
                "a row was flagged"
            );
            Ok(())
        })
    };
    let mut case = Case::new(name, time(config, caches)?, traffic(model, batch));
    case.beside("eager", time(config.with_eager(true), model.caches(batch * PAGES)?)?);
    parts.into_iter().for_each(|(op, micros)| case.part(op, micros));
    Ok(case)
}
