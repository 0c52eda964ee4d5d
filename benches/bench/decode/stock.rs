//! The same step in stock Burn, with every advantage: joined projections, a captured graph, a dense
//! cache of just the context at a fixed position, and a greedy draw.

use super::{CONTEXT, layer_shape};
use crate::{
    inputs::{DTYPE, random},
    timing::step_time,
};
use anyhow::{Result, ensure};
use burn::tensor::{DType, Int, Tensor, activation, capture, module::attention, s};
use burn_fused_models::Model;
use burn_fused_ops::nn::GemmaRmsNorm;
use burn_fused_ops::nn::Projection;
use fused_ops_workspace::layer_shape::LayerShape;

/// `[batch, kv_heads, tokens, head_size]`: the queries of each key head, its keys, and its values.
type Attention = fn([Tensor<4>; 3]) -> Tensor<4>;

/// With the faster of Burn's attention and a plain one.
pub fn time(model: &Model, batch: usize) -> Result<f64> {
    let builtin: Attention =
        |[queries, keys, values]| attention(queries, keys, values, None, None, Default::default());
    let plain: Attention = |[queries, keys, values]| {
        let scale = (keys.dims()[3] as f32).sqrt();
        activation::softmax(queries.matmul(keys.transpose()) / scale, 3).matmul(values)
    };
    Ok(time_with(model, batch, builtin)?.min(time_with(model, batch, plain)?))
}

fn project(projection: &Projection, input: Tensor<2>) -> Tensor<2> {
    let Projection::Float(layer) = projection else { unreachable!("stock Burn has no FP8") };
    input.matmul(layer.weight.val())
}

fn time_with(model: &Model, batch: usize, attend: Attention) -> Result<f64> {
    let device = &model.embedding.val().device();
    let LayerShape { inner, heads, kv_heads, head_size, .. } = layer_shape();
    let cache = || Some(random([batch, kv_heads, CONTEXT, head_size], device));
    let mut caches: Vec<[Option<Tensor<4>>; 2]> =
        model.blocks.iter().map(|_| [cache(), cache()]).collect();
    let tokens = Tensor::<1, Int>::arange(0..batch as i64, (device, DType::I32));
    let angles =
        model.rope.table().narrow(0, CONTEXT - 1, 1).cast(DTYPE).reshape([1, 1, 1, head_size]);
    let half = |heads: &Tensor<4>, index: usize| {
        heads.clone().narrow(3, index * head_size / 2, head_size / 2)
    };
    let [cosines, sines] = [0, 1].map(|index| half(&angles, index));
    let norm = |norm: &GemmaRmsNorm, input: Tensor<2>| {
        burn::nn::RmsNorm { gamma: norm.gamma.clone(), epsilon: norm.epsilon }.forward(input)
    };

    let mut graph = capture(device, || {
        let mut stream = model.embedding.val().select(0, tokens.clone());
        for (layer, cache) in model.blocks.iter().zip(&mut caches) {
            let qkv = project(&layer.qkv, norm(&layer.attention_norm, stream.clone()));
            let qkv = qkv.reshape([batch, heads + 2 * kv_heads, 1, head_size]);
            let [left, right] =
                [0, 1].map(|index| half(&qkv.clone().narrow(1, 0, heads + kv_heads), index));
            let rotated = vec![
                left.clone() * cosines.clone() - right.clone() * sines.clone(),
                right * cosines.clone() + left * sines.clone(),
            ];
            let rotated = Tensor::cat(rotated, 3);
            let new = [
                rotated.clone().narrow(1, heads, kv_heads),
                qkv.narrow(1, heads + kv_heads, kv_heads),
            ];
            for (held, new) in cache.iter_mut().zip(new) {
                *held = held
                    .take()
                    .map(|held| held.slice_assign(s![.., .., CONTEXT - 1..CONTEXT, ..], new));
            }
            let queries =
                rotated.narrow(1, 0, heads).reshape([batch, kv_heads, heads / kv_heads, head_size]);
            let [keys, values] = cache.clone().map(|held| held.expect("it was put back"));
            stream = stream
                + project(
                    &layer.output,
                    attend([queries, keys, values]).reshape([batch, heads * head_size]),
                );
            let gate_up = project(&super::gated(layer)[0], norm(&layer.mlp_norm, stream.clone()));
            let gated = activation::silu(gate_up.clone().narrow(1, 0, inner))
                * gate_up.narrow(1, inner, inner);
            stream = stream + project(&super::gated(layer)[1], gated);
        }
        project(model.head.as_ref().expect("a head of its own"), norm(&model.norm, stream))
            .argmax(1)
    });
    ensure!(graph.is_hardware(), "stock Burn's step was not captured");
    // SAFETY: the graph borrows all that it uses, and only this thread runs.
    let mut replay = || unsafe { graph.replay() }.clone();
    // Into a vector, since Burn's own data is lazy, and would not wait for the device.
    step_time(super::STEPS, || Ok(replay().try_into_vec_as::<i32>().map(drop)?))
}
