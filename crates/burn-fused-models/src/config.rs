//! What the architectures differ in.

use burn_fused_ops::{Activation, RoutingConfig, nn::RopeConfig};

/// A decoder-only transformer, as a `config.json` describes it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The rows of the embedding.
    pub vocab: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width of the gated MLP.
    pub inner: usize,
    /// The query heads.
    pub heads: usize,
    /// The key heads, and as many value heads.
    pub kv_heads: usize,
    /// The columns of a head.
    pub head_size: usize,
    /// Makes its attention latent (MLA). A head then has `head_size` columns in its queries and keys alone.
    pub latent: Option<LatentConfig>,
    /// Makes some of its MLPs mixtures of experts.
    pub experts: Option<ExpertsConfig>,
    /// The most tokens of a sequence.
    pub context: usize,
    /// What each layer attends to.
    pub layers: Vec<Attention>,
    /// The RoPE of the layers that see every token.
    pub rope: RopeConfig,
    /// That of the layers with a sliding window, if they have their own.
    pub sliding_rope: Option<RopeConfig>,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    /// Of every norm.
    pub epsilon: f32,
    /// The MLP's gate.
    pub activation: Activation,
    /// Whether the queries', keys' and values' projections have biases.
    pub qkv_bias: bool,
    /// The same for the projection of attention's output.
    pub output_bias: bool,
    /// The same for the MLP's.
    pub mlp_bias: bool,
    /// Whether each query and key head has a norm (QK-norm).
    pub head_norms: bool,
    /// Whether attention's and the MLP's outputs have norms too.
    pub post_norms: bool,
    /// Whether norms multiply by `1 + weight`.
    pub gemma_norms: bool,
    /// Multiplies each embedding.
    pub embedding_scale: Option<f32>,
    /// Bounds each logit by `cap × tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    /// Whether the embedding may serve as the head.
    pub is_tied: bool,
    /// The tokens that end an answer, unless a `generation_config.json` has its own.
    pub end_tokens: Vec<u32>,
    /// What starts the name of each tensor. The checkpoint's others are not the language model's.
    pub prefix: &'static str,
    /// The layers after the last that a checkpoint may also have, for multi-token prediction. They are not
    /// loaded.
    pub draft_layers: usize,
}

/// The sizes of multi-head latent attention.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct LatentConfig {
    /// The width that queries pass through, if they are compressed.
    pub query_rank: Option<usize>,
    /// That of the latent, from which every head's key and value follow.
    pub rank: usize,
    /// The last columns of a query or a key, which rotate.
    pub rotary_size: usize,
    /// The columns of a value.
    pub value_size: usize,
}

/// A mixture of experts.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ExpertsConfig {
    /// For each layer, whether it has one.
    pub layers: Vec<bool>,
    /// The routed experts.
    pub count: usize,
    /// The width of each one's gate.
    pub inner: usize,
    /// That of the shared expert, if there is one.
    pub shared_inner: Option<usize>,
    /// How they are chosen.
    pub routing: RoutingConfig,
    /// Whether the router has a bias, and computes in f32 whatever the model's dtype.
    pub corrects_scores: bool,
}

/// What a layer attends to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attention {
    /// Every token so far.
    Full,
    /// That many of the newest.
    Sliding(usize),
}

impl Attention {
    /// The tokens of a sliding window.
    pub fn window(self) -> Option<usize> {
        if let Self::Sliding(window) = self { Some(window) } else { None }
    }
}
