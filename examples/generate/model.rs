//! Llama, for one sequence.

use crate::{config::Config, weights::Weights};
use anyhow::Result;
use burn::tensor::{DType, Device, Int, Tensor, TensorData, activation};

pub struct Llama {
    embedding: Tensor<2>,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    head_size: usize,
    rope_theta: f64,
    /// The tokens that the layers have cached.
    seen: usize,
}

struct Layer {
    attention_norm: RmsNorm,
    attention: Attention,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

struct Attention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    /// The keys and values so far, as `[kv_heads, tokens, head_size]`.
    cache: Option<[Tensor<3>; 2]>,
}

/// A weight of `[outputs, inputs]`, as checkpoints store it.
struct Linear(Tensor<2>);

struct RmsNorm {
    weight: Tensor<1>,
    epsilon: f32,
}

/// What attention needs to know of the new tokens' positions.
struct Positions {
    /// `[1, tokens, head_size / 2]`.
    cos: Tensor<3>,
    sin: Tensor<3>,
    /// `[1, tokens, all tokens]`: -inf where a token would see its future.
    causal_bias: Tensor<3>,
}

impl Llama {
    pub fn load(config: &Config, weights: &mut Weights) -> Result<Self> {
        let table = [config.vocab_size, config.hidden_size];
        let embedding = weights.take("model.embed_tokens", table)?;
        let head = if config.tie_word_embeddings {
            embedding.clone()
        } else {
            weights.take("lm_head", table)?
        };
        let layers = (0..config.num_hidden_layers)
            .map(|layer| Layer::load(config, weights, &format!("model.layers.{layer}")));
        Ok(Self {
            embedding,
            layers: layers.collect::<Result<_>>()?,
            norm: RmsNorm::load(config, weights, "model.norm")?,
            head: Linear(head),
            head_size: config.head_size(),
            rope_theta: config.rope_theta(),
            seen: 0,
        })
    }

    /// Takes the next tokens, and gives the `[1, vocab]` logits that follow them.
    pub fn forward(&mut self, tokens: Tensor<1, Int>) -> Tensor<2> {
        let [count] = tokens.dims();
        let positions = self.positions(count, &tokens.device());
        self.seen += count;
        let embedded = self.embedding.clone().select(0, tokens);
        let hidden = self
            .layers
            .iter_mut()
            .fold(embedded, |hidden, layer| layer.forward(hidden, &positions));
        self.head.forward(self.norm.forward(hidden.narrow(0, count - 1, 1)))
    }

    fn positions(&self, count: usize, device: &Device) -> Positions {
        let table = |width: usize, cell: &dyn Fn(usize, usize) -> f64| {
            let rows = self.seen..self.seen + count;
            let cells = rows
                .flat_map(|position| (0..width).map(move |column| cell(position, column) as f32));
            Tensor::from_data(
                TensorData::new(cells.collect(), [1, count, width]),
                (device, DType::F32),
            )
        };
        let pairs = self.head_size / 2;
        let angle = |position: usize, pair: usize| {
            position as f64 / self.rope_theta.powf(pair as f64 / pairs as f64)
        };
        Positions {
            cos: table(pairs, &|position, pair| angle(position, pair).cos()),
            sin: table(pairs, &|position, pair| angle(position, pair).sin()),
            causal_bias: table(self.seen + count, &|position, seen| {
                if seen > position { f64::NEG_INFINITY } else { 0.0 }
            }),
        }
    }
}

impl Layer {
    fn load(config: &Config, weights: &mut Weights, layer: &str) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let [queries, keys] =
            [config.num_attention_heads, config.kv_heads()].map(|heads| heads * config.head_size());
        let mut linear = |name: &str, shape: [usize; 2]| {
            weights.take(&format!("{layer}.{name}_proj"), shape).map(Linear)
        };
        Ok(Self {
            attention: Attention {
                query: linear("self_attn.q", [queries, hidden])?,
                key: linear("self_attn.k", [keys, hidden])?,
                value: linear("self_attn.v", [keys, hidden])?,
                output: linear("self_attn.o", [hidden, queries])?,
                cache: None,
            },
            gate: linear("mlp.gate", [inner, hidden])?,
            up: linear("mlp.up", [inner, hidden])?,
            down: linear("mlp.down", [hidden, inner])?,
            attention_norm: RmsNorm::load(config, weights, &format!("{layer}.input_layernorm"))?,
            mlp_norm: RmsNorm::load(config, weights, &format!("{layer}.post_attention_layernorm"))?,
        })
    }

    fn forward(&mut self, hidden: Tensor<2>, positions: &Positions) -> Tensor<2> {
        let hidden =
            hidden.clone() + self.attention.forward(self.attention_norm.forward(hidden), positions);
        let normed = self.mlp_norm.forward(hidden.clone());
        hidden
            + self.down.forward(
                activation::silu(self.gate.forward(normed.clone())) * self.up.forward(normed),
            )
    }
}

impl Attention {
    fn forward(&mut self, hidden: Tensor<2>, positions: &Positions) -> Tensor<2> {
        let [_, count, pairs] = positions.cos.dims();
        let head_size = pairs * 2;
        let by_head = |linear: &Linear| {
            let heads = linear.0.dims()[0] / head_size;
            linear.forward(hidden.clone()).reshape([count, heads, head_size]).swap_dims(0, 1)
        };
        let queries = positions.rotate(by_head(&self.query));
        let (mut keys, mut values) = (positions.rotate(by_head(&self.key)), by_head(&self.value));
        if let Some([old_keys, old_values]) = self.cache.take() {
            (keys, values) =
                (Tensor::cat(vec![old_keys, keys], 1), Tensor::cat(vec![old_values, values], 1));
        }
        self.cache = Some([keys.clone(), values.clone()]);

        // The queries that share a key-value head are stacked, so that it is not repeated.
        let ([heads, ..], [kv_heads, seen, _]) = (queries.dims(), keys.dims());
        let stacked = heads / kv_heads * count;
        let scores = queries.reshape([kv_heads, stacked, head_size]).matmul(keys.swap_dims(1, 2));
        let scores = scores.reshape([heads, count, seen]) / (head_size as f32).sqrt()
            + positions.causal_bias.clone();
        let mixed =
            activation::softmax(scores, 2).reshape([kv_heads, stacked, seen]).matmul(values);
        self.output.forward(
            mixed
                .reshape([heads, count, head_size])
                .swap_dims(0, 1)
                .reshape([count, heads * head_size]),
        )
    }
}

impl Positions {
    fn rotate(&self, heads: Tensor<3>) -> Tensor<3> {
        let pairs = self.cos.dims()[2];
        let (low, high) = (heads.clone().narrow(2, 0, pairs), heads.narrow(2, pairs, pairs));
        let new_low = low.clone() * self.cos.clone() - high.clone() * self.sin.clone();
        Tensor::cat(vec![new_low, high * self.cos.clone() + low * self.sin.clone()], 2)
    }
}

impl Linear {
    fn forward(&self, input: Tensor<2>) -> Tensor<2> {
        input.matmul(self.0.clone().transpose())
    }
}

impl RmsNorm {
    fn load(config: &Config, weights: &mut Weights, module: &str) -> Result<Self> {
        Ok(Self {
            weight: weights.take(module, [config.hidden_size])?,
            epsilon: config.rms_norm_eps,
        })
    }

    fn forward(&self, hidden: Tensor<2>) -> Tensor<2> {
        let rms = (hidden.clone().square().mean_dim(1) + self.epsilon).sqrt();
        hidden / rms * self.weight.clone().unsqueeze()
    }
}
