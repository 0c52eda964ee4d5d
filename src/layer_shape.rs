//! The sizes of a Llama layer, and what warm-up needs to know of them.

use burn::tensor::DType;
use burn_fused_models::PAGE_SIZE;
use burn_fused_ops::{
    Activation, AttentionOptions, HeadShape, KvCacheConfig, Workload, nn::RopeConfig,
};

/// The sizes of a layer.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the names say it")]
pub struct LayerShape {
    pub hidden: usize,
    pub inner: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl LayerShape {
    /// In the proportions of Llama 3 8B, which this is at 4,096.
    pub fn like_llama3(hidden: usize) -> Self {
        let kv_heads = hidden.div_ceil(512);
        Self {
            hidden,
            inner: (hidden / 2).saturating_mul(7).max(1),
            heads: 4 * kv_heads,
            kv_heads,
            head_size: 128,
        }
    }

    /// A cache of `pages` pages.
    pub fn cache(&self, pages: usize, dtype: DType) -> KvCacheConfig {
        KvCacheConfig::new([pages, PAGE_SIZE], [self.kv_heads, self.head_size], dtype)
    }

    /// Adds the layer's ops to `workload`.
    pub fn describe(&self, workload: Workload, fp8: bool) -> Workload {
        let Self { hidden, inner, heads, head_size, .. } = *self;
        let shape =
            HeadShape::new(heads, RopeConfig::new(head_size, 1), self.cache(1, workload.dtype))
                .with_attention(AttentionOptions::default());
        let workload = workload
            .with_norm(hidden, false)
            .with_activation(Activation::SiluAndMul, 2 * inner)
            .with_heads(shape);
        let with_projection = if fp8 { Workload::with_fp8_linear } else { Workload::with_linear };
        self.projections().into_iter().fold(workload, with_projection)
    }

    /// The outputs and inputs of the joined q/k/v, the output, the joined gate/up, and the down.
    pub fn projections(&self) -> [[usize; 2]; 4] {
        let Self { hidden, inner, heads, kv_heads, head_size } = *self;
        [
            [(heads + 2 * kv_heads) * head_size, hidden],
            [hidden, heads * head_size],
            [2 * inner, hidden],
            [hidden, inner],
        ]
    }
}
