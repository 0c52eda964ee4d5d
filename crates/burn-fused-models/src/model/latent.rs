//! Multi-head latent attention (MLA).
//!
//! Over the cache it is *absorbed*: queries are taken into the latent's space, and results out of it, so
//! no key or value is ever made. That has over three times the products, so a prompt's own tokens are
//! *expanded* into keys and values instead.

use super::stream::Stream;
use crate::config::{LatentConfig, ModelConfig};
use burn::{
    module::{Module, Param},
    tensor::{Int, Tensor, s},
};
use burn_fused_ops::{
    Attended, AttentionOptions, KvCache, Pages, batched_linear, concat_mla_absorb_q, concat_mla_k,
    merge_attention,
    nn::{GemmaRmsNorm, Linear, Projection, Rope},
    ragged_attention,
};

/// With no more queries than this for each sequence, expanding them saves less than its launches cost.
const FEW_QUERIES: usize = 8;

/// What latent attention has between a block's first projection and its output. It does not train.
#[derive(Module, Debug)]
pub struct LatentAttention {
    /// From compressed queries to their heads.
    queries: Option<(GemmaRmsNorm, Projection)>,
    norm: GemmaRmsNorm,
    /// From a latent to each head's key, less its rotary part, and value.
    expansion: Linear,
    /// Its keys' half as `[heads, latent, key]`, and its values' as `[heads, value, latent]`.
    absorbed: [Param<Tensor<3>>; 2],
    #[module(skip)]
    sizes: LatentConfig,
    #[module(skip)]
    options: AttentionOptions,
}

/// Some tokens, as `[tokens, heads, size]`. The keys and the latents have one head.
pub struct Parts {
    /// Their columns that do not rotate.
    queries: Tensor<3>,
    rotary_queries: Tensor<3>,
    rotary_keys: Tensor<3>,
    latents: Tensor<3>,
}

impl LatentAttention {
    /// `expansion` is `[heads × (key + value), latent]`.
    pub(super) fn new(
        queries: Option<(GemmaRmsNorm, Projection)>,
        norm: GemmaRmsNorm,
        expansion: Tensor<2>,
        (config, sizes): (&ModelConfig, LatentConfig),
    ) -> Self {
        let (key_size, value_size) = (config.head_size - sizes.rotary_size, sizes.value_size);
        let heads =
            expansion.clone().detach().reshape([config.heads, key_size + value_size, sizes.rank]);
        let halves = [
            heads.clone().narrow(1, 0, key_size).swap_dims(1, 2),
            heads.narrow(1, key_size, value_size),
        ];
        // A view would be copied at every call.
        let packed = |half: Tensor<3>| half.zeros_like().slice_assign(s![.., .., ..], half);
        Self {
            queries,
            norm,
            expansion: Linear::from_weight(expansion, None),
            absorbed: halves.map(packed).map(Param::from_tensor),
            sizes,
            options: AttentionOptions::default().with_scale(config.scale),
        }
    }

    /// Takes the block's first projection: the queries, the latent and the rotary key.
    fn split(&self, projected: Tensor<2>) -> Parts {
        let ([tokens, width], [heads, rank, key_size]) =
            (projected.dims(), self.absorbed[0].val().dims());
        let (rotary_size, query_width) =
            (self.sizes.rotary_size, width - rank - self.sizes.rotary_size);
        let mut queries = projected.clone().narrow(1, 0, query_width);
        if let Some((norm, projection)) = &self.queries {
            (queries, _) = Stream { residual: queries, update: None }.projected(norm, projection);
        }
        let (queries, shared) = (
            queries.reshape([tokens, heads, key_size + rotary_size]),
            projected.unsqueeze_dim::<3>(1),
        );
        Parts {
            queries: queries.clone().narrow(2, 0, key_size),
            rotary_queries: queries.narrow(2, key_size, rotary_size),
            rotary_keys: shared.clone().narrow(2, query_width + rank, rotary_size),
            latents: self.norm.forward(shared.narrow(2, query_width, rank)),
        }
    }

    /// Rotates the block's first projection, and caches it.
    pub(super) fn write(
        &self,
        projected: Tensor<2>,
        rope: &Rope,
        [positions, slots]: [&Tensor<1, Int>; 2],
        cache: &mut KvCache,
    ) -> Parts {
        let Parts { queries, rotary_queries, rotary_keys, latents } = self.split(projected);
        let parts = [rotary_queries, rotary_keys, latents.clone()];
        let (rotary_queries, rotary_keys) =
            rope.forward_latent_cached(parts, positions.clone(), cache, slots.clone());
        Parts { queries, rotary_queries, rotary_keys, latents }
    }

    /// After [`write`](Self::write). The two forms round differently, so batch invariance takes one.
    pub(super) fn attend(
        &self,
        parts: Parts,
        pages: &Pages,
        batch_invariant: bool,
        cache: &mut KvCache,
    ) -> Tensor<2> {
        let [of_keys, of_values] = self.absorbed.each_ref().map(Param::val);
        let absorbed = batched_linear(parts.queries.clone(), of_keys, Default::default());
        let queries = concat_mla_absorb_q(absorbed, parts.rotary_queries.clone());
        let values = |latents: Tensor<3>| batched_linear(latents, of_values, Default::default());

        let is_prompt = queries.dims()[0] > FEW_QUERIES * pages.lengths.dims()[0];
        let Some(starts) = pages.starts.clone().filter(|_| is_prompt && !batch_invariant) else {
            return values(cache.attend(queries, pages, self.options)).flatten(1, 2);
        };
        let prefix = cache.attend_with(queries, None, pages, self.options.with_prefix_only(true));
        let prefix = Attended::new(values(prefix.output), prefix.log_sum_exp);
        merge_attention(prefix, self.expanded(parts, starts)).output.flatten(1, 2)
    }

    /// With no cache.
    pub(super) fn forward(
        &self,
        projected: Tensor<2>,
        rope: &Rope,
        [positions, starts]: [Tensor<1, Int>; 2],
    ) -> Tensor<2> {
        let Parts { queries, rotary_queries, rotary_keys, latents } = self.split(projected);
        let (rotary_queries, rotary_keys) = rope.forward(rotary_queries, rotary_keys, positions);
        self.expanded(Parts { queries, rotary_queries, rotary_keys, latents }, starts)
            .output
            .flatten(1, 2)
    }

    fn expanded(&self, parts: Parts, starts: Tensor<1, Int>) -> Attended<3> {
        let ([tokens, heads, key_size], value_size) = (parts.queries.dims(), self.sizes.value_size);
        let both =
            self.expansion.forward(parts.latents).reshape([tokens, heads, key_size + value_size]);
        let keys = concat_mla_k(both.clone().narrow(2, 0, key_size), parts.rotary_keys);
        let queries = concat_mla_absorb_q(parts.queries, parts.rotary_queries);
        ragged_attention(
            [queries, keys, both.narrow(2, key_size, value_size)],
            starts,
            self.options,
        )
    }
}
