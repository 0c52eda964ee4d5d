//! Llama, for one sequence.

use crate::{config::Config, weights::Weights};
use anyhow::Result;
use burn::tensor::{Bool, DType, Int, Tensor, activation};
use burn_fused_ops::{
    KvCache, KvCacheConfig, PackedQkv, add_rms_norm, nn::Rope, rms_norm, silu_and_mul,
};

const PAGE_SIZE: usize = 16;

pub struct Llama {
    embedding: Tensor<2>,
    layers: Vec<Layer>,
    /// Each block's input norm in turn, and then the final one.
    norms: Vec<Tensor<1>>,
    epsilon: f32,
    head: Linear,
    rope: Rope,
    /// The tokens that the layers have cached.
    seen: usize,
}

struct Layer {
    /// Queries, keys and values as one projection, and the gate and up projections as another.
    qkv: Linear,
    heads: PackedQkv,
    cache: KvCache,
    output: Linear,
    gate_up: Linear,
    down: Linear,
}

/// A weight of `[outputs, inputs]`, as checkpoints store it.
struct Linear(Tensor<2>);

/// What attention needs to know of a step. With one sequence, a token's slot is its position.
struct Step<'a> {
    rope: &'a Rope,
    new: Tensor<1, Int>,
    all: Tensor<1, Int>,
    /// `[1, new, all]`: true where a token would see its future.
    future: Tensor<3, Bool>,
}

impl Llama {
    /// With room for `positions` tokens.
    pub fn load(config: &Config, weights: &mut Weights, positions: usize) -> Result<Self> {
        let table = [config.vocab_size, config.hidden_size];
        let embedding = weights.take("model.embed_tokens", table)?;
        let head = if config.tie_word_embeddings {
            embedding.clone()
        } else {
            weights.take("lm_head", table)?
        };
        let (mut layers, mut norms) = (Vec::new(), Vec::new());
        for layer in (0..config.num_hidden_layers).map(|layer| format!("model.layers.{layer}")) {
            layers.push(Layer::load(config, weights, &layer, positions)?);
            for norm in ["input_layernorm", "post_attention_layernorm"] {
                norms.push(weights.take(&format!("{layer}.{norm}"), [config.hidden_size])?);
            }
        }
        norms.push(weights.take("model.norm", [config.hidden_size])?);
        let rope = config.rope(positions)?.init(weights.device)?;
        Ok(Self {
            embedding,
            layers,
            norms,
            epsilon: config.rms_norm_eps,
            head: Linear(head),
            rope,
            seen: 0,
        })
    }

    /// Takes the next tokens, and gives the `[1, vocab]` logits that follow them.
    pub fn forward(&mut self, tokens: Tensor<1, Int>) -> Tensor<2> {
        let ([count], device) = (tokens.dims(), &tokens.device());
        let (first, end) = (self.seen as i64, (self.seen + count) as i64);
        self.seen += count;
        let [new, all] = [first, 0].map(|start| Tensor::arange(start..end, (device, DType::I32)));
        let future =
            all.clone().reshape([1, 1, self.seen]).greater(new.clone().reshape([1, count, 1]));
        let step = Step { rope: &self.rope, new, all, future };

        // Each block's output joins the residual in the launch that norms the next block's input.
        let mut residual = self.embedding.clone().select(0, tokens);
        let mut hidden = rms_norm(residual.clone(), self.norms[0].clone(), self.epsilon);
        for (layer, norms) in self.layers.iter_mut().zip(self.norms[1..].chunks(2)) {
            let normed =
                add_rms_norm(layer.attend(hidden, &step), residual, norms[0].clone(), self.epsilon);
            let mixed = layer.down.forward(silu_and_mul(layer.gate_up.forward(normed.output)));
            let normed = add_rms_norm(mixed, normed.residual, norms[1].clone(), self.epsilon);
            (hidden, residual) = (normed.output, normed.residual);
        }
        self.head.forward(hidden.narrow(0, count - 1, 1))
    }
}

impl Layer {
    fn load(config: &Config, weights: &mut Weights, layer: &str, positions: usize) -> Result<Self> {
        let (hidden, inner, head_size) =
            (config.hidden_size, config.intermediate_size, config.head_size());
        let heads = PackedQkv::new(config.num_attention_heads, config.kv_heads());
        let (queries, keys) = (heads.query_heads * head_size, heads.kv_heads * head_size);
        let cache = KvCacheConfig::new(
            [positions.div_ceil(PAGE_SIZE), PAGE_SIZE],
            [heads.kv_heads, head_size],
            DType::F32,
        );
        let cache = KvCache::new(cache, weights.device)?;
        let mut joined = |parts: &[(&str, usize)], inputs: usize| {
            let parts = parts.iter().map(|&(name, outputs)| {
                weights.take(&format!("{layer}.{name}_proj"), [outputs, inputs])
            });
            anyhow::Ok(Linear(Tensor::cat(parts.collect::<Result<_>>()?, 0)))
        };
        Ok(Self {
            qkv: joined(
                &[("self_attn.q", queries), ("self_attn.k", keys), ("self_attn.v", keys)],
                hidden,
            )?,
            heads,
            cache,
            output: joined(&[("self_attn.o", hidden)], queries)?,
            gate_up: joined(&[("mlp.gate", inner), ("mlp.up", inner)], hidden)?,
            down: joined(&[("mlp.down", hidden)], inner)?,
        })
    }

    fn attend(&mut self, hidden: Tensor<2>, step: &Step) -> Tensor<2> {
        let qkv = self.qkv.forward(hidden);
        let qkv = step.rope.forward_packed_cached(
            qkv,
            &self.heads,
            step.new.clone(),
            &mut self.cache,
            step.new.clone(),
        );
        let (keys, values) = self.cache.gather(step.all.clone());

        let ([count, _], [seen, kv_heads, head_size]) = (qkv.dims(), keys.dims());
        let heads = self.heads.query_heads;
        let queries =
            qkv.narrow(1, 0, heads * head_size).reshape([count, heads, head_size]).swap_dims(0, 1);
        // The queries that share a key-value head are stacked, so that it is not repeated.
        let stacked = heads / kv_heads * count;
        let scores =
            queries.reshape([kv_heads, stacked, head_size]).matmul(keys.permute([1, 2, 0]));
        let scores = scores.reshape([heads, count, seen]) / (head_size as f32).sqrt();
        let shares =
            activation::softmax(scores.mask_fill(step.future.clone(), f32::NEG_INFINITY), 2);
        let mixed = shares.reshape([kv_heads, stacked, seen]).matmul(values.swap_dims(0, 1));
        self.output.forward(
            mixed
                .reshape([heads, count, head_size])
                .swap_dims(0, 1)
                .reshape([count, heads * head_size]),
        )
    }
}

impl Linear {
    fn forward(&self, input: Tensor<2>) -> Tensor<2> {
        input.matmul(self.0.clone().transpose())
    }
}
