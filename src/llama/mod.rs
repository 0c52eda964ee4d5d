//! Llama, on the fused ops.

mod linear;
mod random;
mod shape;

pub use linear::Linear;
pub use random::RandomWeights;
pub use shape::{LayerShape, LlamaShape, PAGE_SIZE};

use anyhow::Result;
use burn::{
    module::Param,
    tensor::{DType, Device, Int, Tensor},
};
use burn_fused_ops::{
    AttentionOptions, DecodeModel, DecodeStep, KvCache, PackedQkv, Pages,
    nn::{RmsNorm, Rope},
};
use linear::Stream;

/// Where a model's weights come from. Modules have their names in transformers.
pub trait Weights {
    /// The weight of `module`.
    fn tensor<const D: usize>(&self, module: &str, shape: [usize; D]) -> Result<Tensor<D>>;

    /// Modules and their outputs, joined as one layer.
    fn projections(&self, parts: &[(String, usize)], inputs: usize) -> Result<Linear>;

    /// The head, if it is not the embedding.
    fn head(&self, shape: [usize; 2]) -> Result<Linear>;
}

/// The weights. The KV caches are apart, so that a decoder can own them.
#[derive(Debug, Clone)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Llama {
    pub shape: LlamaShape,
    pub embedding: Tensor<2>,
    pub layers: Vec<Layer>,
    pub norm: RmsNorm,
    pub head: Linear,
    pub rope: Rope,
}

/// One block. Queries, keys and values are one projection, and the gate and up projections another.
#[derive(Debug, Clone)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Layer {
    pub attention_norm: RmsNorm,
    pub qkv: Linear,
    pub output: Linear,
    pub mlp_norm: RmsNorm,
    pub gate_up: Linear,
    pub down: Linear,
}

impl Llama {
    /// Takes each of its tensors from `weights`.
    pub fn load(shape: LlamaShape, weights: &impl Weights, device: &Device) -> Result<Self> {
        let table = [shape.vocab, shape.layer.hidden];
        let embedding = weights.tensor("model.embed_tokens", table)?;
        let head =
            if shape.is_tied { Linear::Float(embedding.clone()) } else { weights.head(table)? };
        let layers = (0..shape.layers)
            .map(|layer| Layer::load(&shape, weights, &format!("model.layers.{layer}")));
        Ok(Self {
            shape,
            embedding,
            layers: layers.collect::<Result<_>>()?,
            norm: load_norm(&shape, weights, "model.norm")?,
            head,
            rope: shape.rope.init(device)?,
        })
    }

    /// A cache of `pages` pages for each layer.
    pub fn caches(&self, pages: usize) -> Result<Vec<KvCache>> {
        let (config, device) =
            (self.shape.layer.cache(pages, self.embedding.dtype()), self.embedding.device());
        self.layers.iter().map(|_| Ok(KvCache::new(config, &device)?)).collect()
    }

    /// Whether any layer's projections are FP8.
    pub fn is_fp8(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.qkv, Linear::Fp8(_)))
    }

    /// Caches `tokens`, which start at position `first` of the sequence that has `pages`, and gives the
    /// logits that follow each.
    pub fn score(
        &self,
        caches: &mut [KvCache],
        pages: &[u32],
        first: usize,
        tokens: &[u32],
    ) -> Result<Tensor<2>> {
        let (device, end) = (self.embedding.device(), first + tokens.len());
        let ints = |values: &[u32]| Tensor::<1, Int>::from_data(values, (&device, DType::I32));
        let ragged =
            Pages::ragged(&[pages], &[end], &[0, tokens.len()], &caches[0].config(), &device)?;
        let positions: Vec<u32> = (first as u32..end as u32).collect();
        let size = PAGE_SIZE as u32;
        let slots: Vec<u32> =
            positions.iter().map(|at| pages[(at / size) as usize] * size + at % size).collect();
        Ok(self.logits([&ints(tokens), &ints(&positions), &ints(&slots)], &ragged, caches))
    }

    /// `batch` is the tokens, their positions and their slots.
    fn logits(
        &self,
        batch: [&Tensor<1, Int>; 3],
        pages: &Pages,
        caches: &mut [KvCache],
    ) -> Tensor<2> {
        let stream = self.forward(&self.layers, batch, pages, caches);
        self.head.after_norm(&self.norm, stream).0
    }

    fn forward(
        &self,
        layers: &[Layer],
        batch @ [tokens, ..]: [&Tensor<1, Int>; 3],
        pages: &Pages,
        caches: &mut [KvCache],
    ) -> Stream {
        let mut stream =
            Stream { residual: self.embedding.clone().select(0, tokens.clone()), update: None };
        for (layer, cache) in layers.iter().zip(caches) {
            let (qkv, residual) = self.project(layer, stream, batch, cache);
            let mixed = cache.attend_packed(qkv, pages, AttentionOptions::default());
            let update = Some(layer.output.forward(mixed));
            let (gate_up, residual) =
                layer.gate_up.after_norm(&layer.mlp_norm, Stream { residual, update });
            stream = Stream { residual, update: Some(layer.down.after_gate(gate_up)) };
        }
        stream
    }

    /// Caches a layer's keys and values. Returns its rotated projection, and the new residual.
    fn project(
        &self,
        layer: &Layer,
        stream: Stream,
        [_, positions, slots]: [&Tensor<1, Int>; 3],
        cache: &mut KvCache,
    ) -> (Tensor<2>, Tensor<2>) {
        let heads = PackedQkv::new(self.shape.layer.heads, self.shape.layer.kv_heads);
        let (qkv, residual) = layer.qkv.after_norm(&layer.attention_norm, stream);
        let (positions, slots) = (positions.clone(), slots.clone());
        (self.rope.forward_packed_cached(qkv, &heads, positions, cache, slots), residual)
    }
}

impl DecodeModel for Llama {
    fn decode(&self, step: &DecodeStep, caches: &mut [KvCache]) -> Tensor<2> {
        self.logits([&step.tokens, &step.positions, &step.slots], &step.pages, caches)
    }

    /// Nothing needs what follows the last layer's keys and values.
    fn prefill(&self, step: &DecodeStep, caches: &mut [KvCache]) {
        let Some((last, earlier)) = self.layers.split_last() else { return };
        let batch = [&step.tokens, &step.positions, &step.slots];
        let stream = self.forward(earlier, batch, &step.pages, caches);
        self.project(last, stream, batch, &mut caches[earlier.len()]);
    }
}

fn load_norm(shape: &LlamaShape, weights: &impl Weights, module: &str) -> Result<RmsNorm> {
    let gamma = Param::from_tensor(weights.tensor(module, [shape.layer.hidden])?);
    Ok(RmsNorm { gamma, epsilon: shape.epsilon.into() })
}

impl Layer {
    fn load(shape: &LlamaShape, weights: &impl Weights, layer: &str) -> Result<Self> {
        let LayerShape { hidden, inner, heads, kv_heads, head_size } = shape.layer;
        let (queries, keys) = (heads * head_size, kv_heads * head_size);
        let joined = |parts: &[(&str, usize)], inputs: usize| {
            let named =
                |&(name, outputs): &(&str, usize)| (format!("{layer}.{name}_proj"), outputs);
            weights.projections(&parts.iter().map(named).collect::<Vec<_>>(), inputs)
        };
        Ok(Self {
            attention_norm: load_norm(shape, weights, &format!("{layer}.input_layernorm"))?,
            mlp_norm: load_norm(shape, weights, &format!("{layer}.post_attention_layernorm"))?,
            qkv: joined(
                &[("self_attn.q", queries), ("self_attn.k", keys), ("self_attn.v", keys)],
                hidden,
            )?,
            output: joined(&[("self_attn.o", hidden)], queries)?,
            gate_up: joined(&[("mlp.gate", inner), ("mlp.up", inner)], hidden)?,
            down: joined(&[("mlp.down", hidden)], inner)?,
        })
    }
}
