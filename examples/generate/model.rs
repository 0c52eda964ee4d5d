//! Llama, for one sequence.

use crate::{
    config::Config,
    linear::{Linear, Stream},
    weights::Weights,
};
use anyhow::Result;
use burn::{
    module::Param,
    tensor::{Bool, DType, Int, Tensor, activation},
};
use burn_fused_ops::{
    KvCache, KvCacheConfig, PackedQkv,
    nn::{RmsNorm, Rope},
};

const PAGE_SIZE: usize = 16;

pub struct Llama {
    embedding: Tensor<2>,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    rope: Rope,
    /// The tokens that the layers have cached.
    seen: usize,
}

struct Layer {
    attention_norm: RmsNorm,
    /// Queries, keys and values as one projection, and the gate and up projections as another.
    qkv: Linear,
    heads: PackedQkv,
    cache: KvCache,
    output: Linear,
    mlp_norm: RmsNorm,
    gate_up: Linear,
    down: Linear,
}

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
    pub fn load(config: &Config, weights: &Weights, positions: usize) -> Result<Self> {
        let table = [config.vocab_size, config.hidden_size];
        let embedding = weights.tensor("model.embed_tokens", table)?;
        let head = if config.tie_word_embeddings {
            Linear::Float(embedding.clone())
        } else {
            weights.head(table)?
        };
        let layers = (0..config.num_hidden_layers)
            .map(|layer| Layer::load(config, weights, &format!("model.layers.{layer}"), positions));
        Ok(Self {
            embedding,
            layers: layers.collect::<Result<_>>()?,
            norm: load_norm(config, weights, "model.norm")?,
            head,
            rope: config.rope(positions)?.init(weights.device)?,
            seen: 0,
        })
    }

    pub fn is_fp8(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.qkv, Linear::Fp8(_)))
    }

    /// Runs a step that leaves no trace, so that Burn compiles its own kernels.
    pub fn rehearse(&mut self, device: &burn::tensor::Device) -> Result<()> {
        self.forward(Tensor::zeros([1], (device, DType::I32)), 1).try_into_data()?;
        self.seen = 0;
        Ok(())
    }

    /// Takes the next tokens, and gives the logits that follow each of the `last` of them.
    pub fn forward(&mut self, tokens: Tensor<1, Int>, last: usize) -> Tensor<2> {
        let ([count], device) = (tokens.dims(), &tokens.device());
        let (first, end) = (self.seen as i64, (self.seen + count) as i64);
        self.seen += count;
        let [new, all] = [first, 0].map(|start| Tensor::arange(start..end, (device, DType::I32)));
        let future =
            all.clone().reshape([1, 1, self.seen]).greater(new.clone().reshape([1, count, 1]));
        let step = Step { rope: &self.rope, new, all, future };

        let mut stream =
            Stream { residual: self.embedding.clone().select(0, tokens), update: None };
        for layer in &mut self.layers {
            stream = layer.forward(stream, &step);
        }
        let tail = |rows: Tensor<2>| rows.narrow(0, count - last, last);
        let stream = Stream { residual: tail(stream.residual), update: stream.update.map(tail) };
        self.head.after_norm(&self.norm, stream).0
    }
}

fn load_norm(config: &Config, weights: &Weights, module: &str) -> Result<RmsNorm> {
    let gamma = Param::from_tensor(weights.tensor(module, [config.hidden_size])?);
    Ok(burn::nn::RmsNorm { gamma, epsilon: config.rms_norm_eps.into() }.into())
}

impl Layer {
    fn load(config: &Config, weights: &Weights, layer: &str, positions: usize) -> Result<Self> {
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
        let joined = |parts: &[(&str, usize)], inputs: usize| {
            let named =
                |&(name, outputs): &(&str, usize)| (format!("{layer}.{name}_proj"), outputs);
            weights.projections(&parts.iter().map(named).collect::<Vec<_>>(), inputs)
        };
        Ok(Self {
            attention_norm: load_norm(config, weights, &format!("{layer}.input_layernorm"))?,
            mlp_norm: load_norm(config, weights, &format!("{layer}.post_attention_layernorm"))?,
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

    fn forward(&mut self, stream: Stream, step: &Step) -> Stream {
        let (qkv, residual) = self.qkv.after_norm(&self.attention_norm, stream);
        let stream = Stream { residual, update: Some(self.attend(qkv, step)) };
        let (gate_up, residual) = self.gate_up.after_norm(&self.mlp_norm, stream);
        Stream { residual, update: Some(self.down.after_gate(gate_up)) }
    }

    fn attend(&mut self, qkv: Tensor<2>, step: &Step) -> Tensor<2> {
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
