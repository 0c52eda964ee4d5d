//! The modules that a config implies, by their names in transformers.

use crate::config::ModelConfig;

/// Linear modules that are loaded as one layer.
pub struct Joined {
    /// Each with its outputs.
    pub modules: Vec<(String, usize)>,
    pub inputs: usize,
    pub has_bias: bool,
}

/// A norm's module, and its width.
pub type Norm = (String, usize);

pub struct BlockLayout {
    pub attention_norm: Norm,
    pub qkv: Joined,
    pub head_norms: Option<[Norm; 2]>,
    pub output: Joined,
    pub mlp_norm: Norm,
    pub gate_up: Joined,
    pub down: Joined,
    pub post_norms: Option<[Norm; 2]>,
}

pub struct Layout {
    pub embedding: Joined,
    pub blocks: Vec<BlockLayout>,
    pub norm: Norm,
    pub head: Option<Joined>,
}

impl Layout {
    /// As in transformers, a tied model uses whichever of its embedding and its head `is_stored`, or both.
    pub fn new(config: &ModelConfig, is_stored: impl Fn(&str) -> bool) -> Self {
        let (prefix, inputs) = (config.prefix, config.hidden);
        let [embedding, head] =
            ["model.embed_tokens", "lm_head"].map(|name| format!("{prefix}{name}"));
        let table = |module: String| Joined {
            modules: vec![(module, config.vocab)],
            inputs,
            has_bias: false,
        };
        let (embedding, head) = match (is_stored(&embedding), is_stored(&head)) {
            (false, true) if config.is_tied => (head, None),
            (_, false) if config.is_tied => (embedding, None),
            _ => (embedding, Some(head)),
        };
        let block =
            |layer: usize| BlockLayout::new(config, &format!("{prefix}model.layers.{layer}"));
        Self {
            embedding: table(embedding),
            blocks: (0..config.layers.len()).map(block).collect(),
            norm: (format!("{prefix}model.norm"), inputs),
            head: head.map(table),
        }
    }

    pub fn norms(&self) -> impl Iterator<Item = &Norm> {
        let of_blocks = self.blocks.iter().flat_map(|block| {
            let optional = [&block.head_norms, &block.post_norms].into_iter().flatten().flatten();
            optional.chain([&block.attention_norm, &block.mlp_norm])
        });
        of_blocks.chain([&self.norm])
    }

    /// Those of the blocks.
    pub fn projections(&self) -> impl Iterator<Item = &Joined> {
        self.blocks
            .iter()
            .flat_map(|block| [&block.qkv, &block.output, &block.gate_up, &block.down])
    }

    /// The embedding, and any head.
    pub fn tables(&self) -> impl Iterator<Item = &Joined> {
        [&self.embedding].into_iter().chain(&self.head)
    }
}

impl BlockLayout {
    fn new(config: &ModelConfig, layer: &str) -> Self {
        let &ModelConfig { hidden, inner, head_size, post_norms, .. } = config;
        let (queries, keys) = (config.heads * head_size, config.kv_heads * head_size);
        let joined = |parts: &[(&str, usize)], inputs: usize, has_bias: bool| {
            let modules =
                parts.iter().map(|&(name, outputs)| (format!("{layer}.{name}_proj"), outputs));
            Joined { modules: modules.collect(), inputs, has_bias }
        };
        let norm = |name: &str| (format!("{layer}.{name}_layernorm"), hidden);
        let head_norm = |name: &str| (format!("{layer}.self_attn.{name}_norm"), head_size);
        let qkv = [("self_attn.q", queries), ("self_attn.k", keys), ("self_attn.v", keys)];
        Self {
            attention_norm: norm("input"),
            qkv: joined(&qkv, hidden, config.qkv_bias),
            head_norms: config.head_norms.then(|| ["q", "k"].map(head_norm)),
            output: joined(&[("self_attn.o", hidden)], queries, config.output_bias),
            mlp_norm: norm(if post_norms { "pre_feedforward" } else { "post_attention" }),
            gate_up: joined(&[("mlp.gate", inner), ("mlp.up", inner)], hidden, config.mlp_bias),
            down: joined(&[("mlp.down", hidden)], inner, config.mlp_bias),
            post_norms: post_norms.then(|| ["post_attention", "post_feedforward"].map(norm)),
        }
    }
}

impl Joined {
    pub fn outputs(&self) -> usize {
        self.modules.iter().map(|(_, outputs)| outputs).sum()
    }

    pub fn weights(&self) -> u64 {
        self.outputs() as u64 * self.inputs as u64
    }

    pub fn names(&self) -> Vec<&str> {
        self.modules.iter().map(|(module, _)| module.as_str()).collect()
    }
}
