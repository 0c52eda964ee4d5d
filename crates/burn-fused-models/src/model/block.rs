//! The decoder block of every architecture.

use super::{LatentAttention, Mlp, stream::Stream};
use crate::config::ModelConfig;
use burn::{module::Module, tensor::Tensor};
use burn_fused_ops::{
    NormOptions, PackedQkv,
    nn::{GemmaRmsNorm, Projection},
};

/// Attention, and then an MLP.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct Block {
    /// Before attention.
    pub attention_norm: GemmaRmsNorm,
    /// The queries, the keys and the values, as one layer. Latent attention has a latent and a rotary key
    /// in place of the last two.
    pub qkv: Projection,
    /// Of each query head, and of each key head.
    pub head_norms: Option<[GemmaRmsNorm; 2]>,
    /// Makes attention latent.
    pub latent: Option<LatentAttention>,
    /// After attention.
    pub output: Projection,
    /// Before the MLP.
    pub mlp_norm: GemmaRmsNorm,
    /// Dense, or a mixture of experts.
    pub mlp: Mlp,
    /// Of attention's output, and of the MLP's.
    pub post_norms: Option<[GemmaRmsNorm; 2]>,
}

impl Block {
    /// `attend` takes the packed projection through attention and [`output`](Self::output).
    pub(super) fn forward(
        &self,
        stream: Stream,
        config: &ModelConfig,
        attend: impl FnOnce(Tensor<2>) -> Tensor<2>,
    ) -> Stream {
        let joining = |residual: Tensor<2>, update: Tensor<2>, half: usize| match &self.post_norms {
            Some(norms) => Stream { residual, update: Some(norms[half].forward(update)) },
            None => Stream { residual, update: Some(update) },
        };
        let (qkv, residual) = stream.projected(&self.attention_norm, &self.qkv);
        let stream = joining(residual, attend(qkv), 0);
        let (update, residual) = self.mlp.forward(stream, &self.mlp_norm, config.activation);
        joining(residual, update, 1)
    }

    /// How its projection splits.
    pub(super) fn heads(&self, config: &ModelConfig) -> PackedQkv {
        let heads = PackedQkv::new(config.heads, config.kv_heads);
        let Some([queries, keys]) = &self.head_norms else { return heads };
        let options = NormOptions::new(config.epsilon).with_gemma(config.gemma_norms);
        heads.with_norms(queries.gamma.val(), keys.gamma.val(), options)
    }
}
