//! The modules that a config implies, by their names in transformers.

use crate::config::{ExpertsConfig, LatentConfig, ModelConfig};
use burn_fused_ops::RoutingConfig;

/// Linear modules that are loaded as one layer.
pub struct Joined {
    /// Each with its outputs, and whether it has a bias.
    pub modules: Vec<(String, usize, bool)>,
    pub inputs: usize,
}

/// A norm's module, and its width.
pub type Norm = (String, usize);

pub struct BlockLayout {
    pub attention_norm: Norm,
    pub qkv: Joined,
    pub head_norms: Option<[Norm; 2]>,
    pub latent: Option<LatentLayout>,
    pub output: Joined,
    pub mlp_norm: Norm,
    pub mlp: MlpLayout,
    pub post_norms: Option<[Norm; 2]>,
}

pub struct LatentLayout {
    pub queries: Option<(Norm, Joined)>,
    pub norm: Norm,
    pub expansion: Joined,
    pub sizes: LatentConfig,
}

pub enum MlpLayout {
    Dense([Joined; 2]),
    Sparse(Box<SparseLayout>),
}

pub struct SparseLayout {
    pub router: Joined,
    /// The name of a tensor.
    pub bias: Option<String>,
    pub experts: String,
    /// As [`Experts::dims`](burn_fused_ops::nn::Experts::dims).
    pub dims: [usize; 3],
    pub routing: RoutingConfig,
    pub shared: Option<[Joined; 2]>,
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
        let table =
            |module: String| Joined { modules: vec![(module, config.vocab, false)], inputs };
        let (embedding, head) = match (is_stored(&embedding), is_stored(&head)) {
            (false, true) if config.is_tied => (head, None),
            (_, false) if config.is_tied => (embedding, None),
            _ => (embedding, Some(head)),
        };
        let block = |layer: usize| BlockLayout::new(config, layer);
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
            let of_latent = block.latent.iter().flat_map(|latent| {
                latent.queries.iter().map(|(norm, _)| norm).chain([&latent.norm])
            });
            optional.chain(of_latent).chain([&block.attention_norm, &block.mlp_norm])
        });
        of_blocks.chain([&self.norm])
    }

    /// Those of the blocks that may be quantised.
    pub fn projections(&self) -> impl Iterator<Item = &Joined> {
        self.blocks.iter().flat_map(|block| {
            let queries =
                block.latent.iter().flat_map(|latent| &latent.queries).map(|(_, joined)| joined);
            let gated = match &block.mlp {
                MlpLayout::Dense(gated) => Some(gated),
                MlpLayout::Sparse(sparse) => sparse.shared.as_ref(),
            };
            queries.chain([&block.qkv, &block.output]).chain(gated.into_iter().flatten())
        })
    }

    /// Those that are always floats: the routers, and latent attention's expansions.
    pub fn matrices(&self) -> impl Iterator<Item = &Joined> {
        let latents = self.blocks.iter().flat_map(|block| &block.latent);
        latents.map(|latent| &latent.expansion).chain(self.mixtures().map(|sparse| &sparse.router))
    }

    pub fn mixtures(&self) -> impl Iterator<Item = &SparseLayout> {
        self.blocks.iter().filter_map(|block| match &block.mlp {
            MlpLayout::Dense(_) => None,
            MlpLayout::Sparse(sparse) => Some(&**sparse),
        })
    }

    /// The embedding, and any head.
    pub fn tables(&self) -> impl Iterator<Item = &Joined> {
        [&self.embedding].into_iter().chain(&self.head)
    }
}

/// Names a layer's modules.
struct Layer(String);

impl Layer {
    fn name(&self, module: &str) -> String {
        format!("{}.{module}", self.0)
    }

    fn joined(&self, parts: &[(&str, usize)], inputs: usize, has_bias: bool) -> Joined {
        let modules = parts.iter().map(|&(module, outputs)| (self.name(module), outputs, has_bias));
        Joined { modules: modules.collect(), inputs }
    }

    fn gated(&self, module: &str, [hidden, inner]: [usize; 2], has_bias: bool) -> [Joined; 2] {
        let [gate, up, down] = ["gate", "up", "down"].map(|name| format!("{module}.{name}_proj"));
        [
            self.joined(&[(&gate, inner), (&up, inner)], hidden, has_bias),
            self.joined(&[(&down, hidden)], inner, has_bias),
        ]
    }

    /// Also returns the first projection.
    fn latent(&self, config: &ModelConfig, sizes: LatentConfig) -> (Joined, LatentLayout) {
        let (&ModelConfig { hidden, heads, head_size, qkv_bias, .. }, rank) = (config, sizes.rank);
        let queries = match sizes.query_rank {
            Some(rank) => (self.name("self_attn.q_a_proj"), rank, qkv_bias),
            None => (self.name("self_attn.q_proj"), heads * head_size, false),
        };
        let latents =
            (self.name("self_attn.kv_a_proj_with_mqa"), rank + sizes.rotary_size, qkv_bias);
        let expanded = heads * (head_size - sizes.rotary_size + sizes.value_size);
        let layout = LatentLayout {
            queries: sizes.query_rank.map(|rank| {
                let norm = (self.name("self_attn.q_a_layernorm"), rank);
                (norm, self.joined(&[("self_attn.q_b_proj", heads * head_size)], rank, false))
            }),
            norm: (self.name("self_attn.kv_a_layernorm"), rank),
            expansion: self.joined(&[("self_attn.kv_b_proj", expanded)], rank, false),
            sizes,
        };
        (Joined { modules: vec![queries, latents], inputs: hidden }, layout)
    }

    fn sparse(&self, hidden: usize, experts: &ExpertsConfig) -> SparseLayout {
        SparseLayout {
            router: self.joined(&[("mlp.gate", experts.count)], hidden, false),
            bias: experts.corrects_scores.then(|| self.name("mlp.gate.e_score_correction_bias")),
            experts: self.name("mlp.experts"),
            dims: [experts.count, hidden, experts.inner],
            routing: experts.routing,
            shared: experts
                .shared_inner
                .map(|inner| self.gated("mlp.shared_experts", [hidden, inner], false)),
        }
    }
}

impl BlockLayout {
    fn new(config: &ModelConfig, number: usize) -> Self {
        let &ModelConfig { hidden, inner, head_size, post_norms, .. } = config;
        let layer = Layer(format!("{}model.layers.{number}", config.prefix));
        let norm = |name: &str| (layer.name(&format!("{name}_layernorm")), hidden);
        let head_norm = |name: &str| (layer.name(&format!("self_attn.{name}_norm")), head_size);

        let (queries, keys) = (config.heads * head_size, config.kv_heads * head_size);
        let parts =
            [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let (compressed, latent) = config.latent.map(|sizes| layer.latent(config, sizes)).unzip();
        let values = config.latent.map_or(queries, |sizes| config.heads * sizes.value_size);
        let mlp = match config
            .experts
            .as_ref()
            .filter(|experts| experts.layers.get(number) == Some(&true))
        {
            Some(experts) => MlpLayout::Sparse(layer.sparse(hidden, experts).into()),
            None => MlpLayout::Dense(layer.gated("mlp", [hidden, inner], config.mlp_bias)),
        };
        Self {
            attention_norm: norm("input"),
            qkv: compressed.unwrap_or_else(|| layer.joined(&parts, hidden, config.qkv_bias)),
            head_norms: config.head_norms.then(|| ["q", "k"].map(head_norm)),
            latent,
            output: layer.joined(&[("self_attn.o_proj", hidden)], values, config.output_bias),
            mlp_norm: norm(if post_norms { "pre_feedforward" } else { "post_attention" }),
            mlp,
            post_norms: post_norms.then(|| ["post_attention", "post_feedforward"].map(norm)),
        }
    }
}

impl Joined {
    pub fn outputs(&self) -> usize {
        self.modules.iter().map(|(_, outputs, _)| outputs).sum()
    }

    pub fn has_bias(&self) -> bool {
        self.modules.iter().any(|&(_, _, has_bias)| has_bias)
    }

    pub fn weights(&self) -> u64 {
        self.outputs() as u64 * self.inputs as u64
    }

    pub fn names(&self) -> Vec<&str> {
        self.modules.iter().map(|(module, ..)| module.as_str()).collect()
    }
}

impl SparseLayout {
    /// Of the routed experts.
    pub fn weights(&self) -> u64 {
        self.dims.iter().map(|&len| len as u64).product::<u64>() * 3
    }
}
