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
use burn::tensor::{DType, Device, Tensor};
use burn_fused_models::*;
use burn_fused_ops::*;
use fused_ops_workspace::layer_shape::LayerShape;

const MOST_ROWS: usize = 64;
const BATCHES: [usize; 3] = [1, 16, MOST_ROWS];
const VOCAB: usize = 128_256;
const LAYERS: usize = 32;
const CONTEXT: usize = 1024;
const STEPS: usize = 31;
const DRAFTS: usize = 4;
/// With room for the steps that are timed. Random weights accept few drafts.
const PAGES: usize = CONTEXT / PAGE_SIZE + 4;

fn layer_shape() -> LayerShape {
    LayerShape::like_llama3(4096)
}

fn model(fp8: bool, device: &Device) -> Result<Model> {
    let LayerShape { hidden, inner, heads, kv_heads, .. } = layer_shape();
    let config = ModelConfig::parse(&serde_json::json!({
        "model_type": "llama", "vocab_size": VOCAB, "hidden_size": hidden, "intermediate_size": inner,
        "num_hidden_layers": LAYERS, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "max_position_embeddings": prompt::LONGEST, "rms_norm_eps": 1e-5,
    }))?;
    let options =
        LoadOptions::default().with_dtype(DTYPE).with_fp8(fp8).with_context(prompt::LONGEST);
    Ok(Model::init(config, &options, device)?)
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
        let model = model(fp8, device)?;
        for (kind, batch, name) in cases {
            let case = match kind {
                "stock" => Case::new(name, stock::time(&model, batch)?, traffic(&model, batch)),
                _ => time_ours(recorder, name, &model, batch)?,
            };
            recorder.record(&case)?;
        }
        if let Some(name) = lone {
            let config = warmed_config(recorder, &model, MOST_ROWS)?;
            let micros = time_steps(&model, (config, None), filled_caches(&model, MOST_ROWS)?, 1)?;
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
fn traffic(model: &Model, batch: usize) -> usize {
    let layer = layer_shape();
    let weights: usize = layer.projections().iter().map(|[outputs, inputs]| outputs * inputs).sum();
    let cached = 2 * batch * CONTEXT * layer.kv_heads * layer.head_size * DTYPE.size();
    LAYERS * (weights * if model.is_fp8() { 1 } else { DTYPE.size() } + cached)
        + VOCAB * layer.hidden * DTYPE.size()
}

fn request(seed: usize) -> Request {
    Request::default().with_temperature(0.8).with_top_k(50).with_top_p(0.95).with_seed(seed as u64)
}

fn warmed_config(recorder: &mut Recorder, model: &Model, rows: usize) -> Result<DecoderConfig> {
    let sampler = SamplerConfig::new(VOCAB, rows);
    let workload = Workload::new(DTYPE, rows, rows).with_slot_maps(true).with_sampler(sampler);
    let workload = workload.with_linear([VOCAB, layer_shape().hidden]);
    recorder.warm_up_all(&layer_shape().describe(workload, model.is_fp8()))?;
    Ok(DecoderConfig::new(sampler, [PAGES, PAGE_SIZE]))
}

fn filled_caches(model: &Model, rows: usize) -> Result<Vec<KvCache>> {
    let (device, layer) = (&model.embedding.val().device(), layer_shape());
    let (mut caches, slots) = (model.caches([rows * PAGES; 2])?, rows * PAGES * PAGE_SIZE);
    let heads = random([slots, layer.kv_heads, layer.head_size], device);
    for cache in &mut caches {
        let slots = Tensor::arange(0..slots as i64, (device, DType::I32));
        cache.write(heads.clone(), heads.clone(), slots);
    }
    Ok(caches)
}

/// With the decoder's last `live` rows in use.
fn time_steps(
    model: &Model,
    (config, speculation): (DecoderConfig, Option<Speculation>),
    caches: Vec<KvCache>,
    live: usize,
) -> Result<f64> {
    let setup =
        speculation.map_or(config.into(), |speculation| config.with_speculation(speculation));
    let mut decoder = Decoder::new(model.clone(), caches, setup, &model.embedding.val().device())?;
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
            step[rows.clone()].iter().all(|next| !next.tokens().is_empty()),
            "a row was flagged"
        );
        Ok(())
    })
}

fn time_ours(recorder: &mut Recorder, name: String, model: &Model, batch: usize) -> Result<Case> {
    let config = warmed_config(recorder, model, batch)?;
    let mut caches = filled_caches(model, batch)?;
    let parts = parts::times(model, &mut caches, batch)?;
    let mut case =
        Case::new(name, time_steps(model, (config, None), caches, batch)?, traffic(model, batch));
    let eager = config.with_eager(true).with_fewest_rows(batch);
    case.beside(
        "eager",
        time_steps(model, (eager, None), model.caches([batch * PAGES; 2])?, batch)?,
    );
    let (invariant, lookup) =
        (config.with_batch_invariant(true), Some(Speculation::by_lookup(DRAFTS)));
    for (name, setup) in [("invariant", (invariant, None)), ("speculative", (config, lookup))] {
        case.beside(name, time_steps(model, setup, filled_caches(model, batch)?, batch)?);
    }
    parts.into_iter().for_each(|(op, micros)| case.part(op, micros));
    Ok(case)
}

/// The gate and up projections, and the down projection.
fn gated(block: &Block) -> &[nn::Projection; 2] {
    let Mlp::Dense(projections) = &block.mlp else { unreachable!("Llama has no experts") };
    projections
}
