//! Our step by op. Each is timed alone, over every layer's own weights and cache.

use super::{CONTEXT, PAGES, VOCAB, gated, layer_shape, request};
use crate::{inputs::random, timing::graph_time};
use anyhow::{Context, Result};
use burn::tensor::{DType, Int, Tensor};
use burn_fused_models::*;
use burn_fused_ops::{nn::Projection, *};

type Pick = fn(&Block) -> &Projection;

/// The microseconds that each op takes of a step.
pub fn times(
    model: &Model,
    caches: &mut [KvCache],
    batch: usize,
) -> Result<Vec<(&'static str, f64)>> {
    let (device, shape) = (&model.embedding.val().device(), layer_shape());
    let (layers, count) = (&model.blocks[..], model.blocks.len() as f64);
    let [hidden, logits] = [shape.hidden, VOCAB].map(|width| random([batch, width], device));
    let mut times = Vec::new();

    let projections: [(&str, Pick); 4] = [
        ("qkv", |layer| &layer.qkv),
        ("output", |layer| &layer.output),
        ("gate_up", |layer| &gated(layer)[0]),
        ("down", |layer| &gated(layer)[1]),
    ];
    for ((name, pick), [_, inputs]) in projections.into_iter().zip(shape.projections()) {
        let input = random([batch, inputs], device);
        let quantized = quantize_fp8(input.clone());
        let op = |layer: &Block| match (pick(layer), name) {
            (Projection::Fp8(layer), "gate_up") => {
                (None, Some(layer.forward_silu_and_mul(quantized.clone())))
            }
            (Projection::Fp8(layer), _) => (Some(layer.forward(quantized.clone())), None),
            (Projection::Float(layer), "gate_up") => {
                (Some(layer.forward_activated(input.clone(), Activation::SiluAndMul)), None)
            }
            (float, _) => (Some(float.forward(input.clone())), None),
        };
        times.push((name, count * graph_time(device, layers, op)?));
    }

    let norms = if model.is_fp8() {
        graph_time(device, layers, |layer| {
            layer.mlp_norm.forward_add_fp8(hidden.clone(), hidden.clone())
        })?
    } else {
        graph_time(device, layers, |layer| {
            layer.mlp_norm.forward_add(hidden.clone(), hidden.clone())
        })?
    };
    times.push(("norms", (2.0 * count + 1.0) * norms));

    let ints = |len: usize| Tensor::<1, Int>::arange(0..len as i64, (device, DType::I32));
    let lengths = Tensor::<1, Int>::full([batch], CONTEXT as i32, (device, DType::I32));
    let pages = Pages::new(ints(batch * PAGES).reshape([batch, PAGES]), lengths.clone());
    let (qkv, slots) = (random([batch, shape.projections()[0][0]], device), ints(batch));
    let (heads, calls) =
        (PackedQkv::new(shape.heads, shape.kv_heads), &(0..layers.len()).collect::<Vec<_>>());
    let rope = |&call: &usize| {
        model.rope.forward_packed_cached(
            qkv.clone(),
            &heads,
            lengths.clone(),
            &mut caches[call],
            slots.clone(),
        )
    };
    times.push(("rope", count * graph_time(device, calls, rope)?));
    let attend = |&call: &usize| {
        let (cache, options) = (&mut caches[call], AttentionOptions::default());
        if model.is_fp8() {
            (None, Some(cache.attend_packed_fp8(qkv.clone(), &pages, options)))
        } else {
            (Some(cache.attend_packed(qkv.clone(), &pages, options)), None)
        }
    };
    times.push(("attention", count * graph_time(device, calls, attend)?));

    let head = model.head.as_ref().context("the head is tied")?;
    times.push(("head", graph_time(device, &[()], |()| head.forward(hidden.clone()))?));
    let mut sampler = Sampler::new(SamplerConfig::new(VOCAB, batch), device)?;
    (0..batch).try_for_each(|slot| sampler.set_request(slot, &request(slot)))?;
    times.push(("sampler", graph_time(device, &[()], |()| sampler.sample(logits.clone()))?));
    Ok(times)
}
