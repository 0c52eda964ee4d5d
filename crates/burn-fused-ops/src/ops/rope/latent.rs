//! RoPE for latent attention, with the write of its cache.

use super::{LatentInputs, ROPE, Rope, RopeOps, call::Call};
use crate::{
    ops::kv_cache::KvCache,
    support::arguments::{bare, returned, to_i32},
};
use burn::{
    backend::Dispatch,
    tensor::{Int, Tensor},
};

impl Rope {
    /// Rotates the rotary parts of `[.., heads, rotary]` queries and of `[.., 1, rotary]` keys, and writes
    /// each token's `[.., 1, latent]` and its rotated key to its slot of a
    /// [latent](crate::KvCacheConfig::latent) cache, in one launch. A slot of -1, or out of range, is
    /// skipped.
    ///
    /// ```
    /// use burn::tensor::{DType, Device, Tensor};
    /// use burn_fused_ops::{KvCache, KvCacheConfig, nn::RopeConfig, upload};
    ///
    /// let device = Device::flex();
    /// let rope = RopeConfig::new(64, 2048).with_interleaved(true).init(&device)?;
    /// let mut cache = KvCache::new(KvCacheConfig::latent([4, 64], [512, 64], DType::F32), &device)?;
    /// let parts = [[1, 16, 64], [1, 1, 64], [1, 1, 512]].map(|shape| Tensor::<3>::ones(shape, &device));
    /// rope.forward_latent_cached(parts, upload(&[0], &device), &mut cache, upload(&[70], &device));
    /// assert_eq!(cache.gather(upload(&[70], &device)).0.sum().into_scalar::<f32>(), 576.0);
    /// # Ok::<(), burn_fused_ops::Error>(())
    /// ```
    #[track_caller]
    pub fn forward_latent_cached<const D: usize>(
        &self,
        [queries, keys, latents]: [Tensor<D>; 3],
        positions: Tensor<1, Int>,
        cache: &mut KvCache,
        slots: Tensor<1, Int>,
    ) -> (Tensor<D>, Tensor<D>) {
        let ([tokens, _, rotary], device) = (ROPE.heads("queries", &queries), queries.device());
        let latent = ROPE.accept(cache.config().latent_size.ok_or("wanted a latent cache"));
        let one_head = |width: usize| {
            let mut dims = queries.dims();
            (dims[D - 2], dims[D - 1]) = (1, width);
            dims
        };
        ROPE.like("keys", &keys, &queries, one_head(rotary));
        ROPE.like("latents", &latents, &queries, one_head(latent));
        cache.check_heads(ROPE, [tokens, 1, latent + rotary], queries.dtype(), &device);
        let angles = self.table.dims()[1];
        ROPE.expect(rotary == angles, format_args!("rotary parts of the table's {angles}"), rotary);
        ROPE.per_token("slot", &slots, tokens, &device);
        ROPE.buffer(tokens * latent, latents.dtype(), &device);
        for heads in [&queries, &keys, &latents] {
            ROPE.refuse_tracked("cached heads", heads);
        }
        Call::separate(self, queries.clone(), positions.clone()).check(None);
        if tokens == 0 {
            return (queries, keys);
        }
        let inputs = LatentInputs {
            queries: bare(queries),
            keys: bare(keys),
            latents: bare(latents),
            table: bare(self.table()),
            positions: to_i32(positions.without_autodiff()).into_dispatch(),
            slots: to_i32(slots.without_autodiff()).into_dispatch(),
            interleaved: self.interleaved,
        };
        let (stores, queries, keys) = Dispatch::rope_latent(cache.stores.lend(), inputs);
        cache.stores.restore(stores);
        (returned(queries, &device), returned(keys, &device))
    }
}
