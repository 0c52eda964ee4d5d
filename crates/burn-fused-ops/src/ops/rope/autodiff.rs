use super::{
    HeadNorms, LatentInputs, MaybeKvStores, ROPE, RopeCache, RopeInputs, RopeOps, Rotated,
};
use crate::{
    ops::kv_cache::KvStores,
    support::{
        arguments::MaybeFloat,
        autodiff::{recorded, untracked},
    },
};
use burn::backend::{
    Autodiff, AutodiffBackend, autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::FloatTensor,
};

impl<B: RopeOps, C: CheckpointStrategy> RopeOps for Autodiff<B, C> {
    fn rope(inputs: RopeInputs<Self>) -> Rotated<Self> {
        let is_alone = matches!(
            (&inputs.keys, &inputs.norms, &inputs.cache),
            (MaybeFloat::None, HeadNorms::None, RopeCache::None)
        );
        if is_alone && inputs.queries.is_tracked() {
            let queries = rotate_tracked::<B, C>(inputs);
            return Rotated { queries, keys: MaybeFloat::None, stores: MaybeKvStores::None };
        }
        let inner = |name: &str, tensor: FloatTensor<Self>| untracked::<B, C>(ROPE, name, tensor);
        let heads = |heads: MaybeFloat<Self>| {
            MaybeFloat::new(heads.get().map(|heads| inner("heads", heads)))
        };
        let Rotated { queries, keys, stores } = B::rope(RopeInputs {
            queries: inner("heads", inputs.queries),
            keys: heads(inputs.keys),
            values: heads(inputs.values),
            table: inner("table", inputs.table),
            positions: inputs.positions,
            norms: match inputs.norms {
                HeadNorms::None => HeadNorms::None,
                HeadNorms::Some(query, key, options) => HeadNorms::Some(
                    inner("norm weights", query),
                    inner("norm weights", key),
                    options,
                ),
            },
            cache: match inputs.cache {
                RopeCache::None => RopeCache::None,
                RopeCache::Some(stores, slots) => RopeCache::Some(stores.rebound(), slots),
            },
            interleaved: inputs.interleaved,
            inverse: inputs.inverse,
            packed_heads: inputs.packed_heads,
        });
        Rotated {
            queries: Self::from_inner(queries),
            keys: MaybeFloat::new(keys.get().map(Self::from_inner)),
            stores: match stores {
                MaybeKvStores::None => MaybeKvStores::None,
                MaybeKvStores::Some(stores) => MaybeKvStores::Some(stores.rebound()),
            },
        }
    }

    fn rope_latent(
        stores: KvStores<Self>,
        inputs: LatentInputs<Self>,
    ) -> (KvStores<Self>, FloatTensor<Self>, FloatTensor<Self>) {
        let LatentInputs { queries, keys, latents, table, positions, slots, interleaved } = inputs;
        let [queries, keys, latents, table] = [queries, keys, latents, table]
            .map(|tensor| untracked::<B, C>(ROPE, "cached heads", tensor));
        let inputs = LatentInputs { queries, keys, latents, table, positions, slots, interleaved };
        let (stores, queries, keys) = B::rope_latent(stores.rebound(), inputs);
        (stores.rebound(), Self::from_inner(queries), Self::from_inner(keys))
    }
}

/// A rotation's transpose is the rotation back.
fn rotate_tracked<B: RopeOps, C: CheckpointStrategy>(
    inputs: RopeInputs<Autodiff<B, C>>,
) -> FloatTensor<Autodiff<B, C>> {
    let RopeInputs { queries, table, positions, interleaved, inverse, packed_heads, .. } = inputs;
    let ((queries, node), table) = (queries.into_parts(), untracked::<B, C>(ROPE, "table", table));
    let rotate = move |heads: FloatTensor<B>, inverse: bool| {
        let plain = RopeInputs::new(heads, table.clone(), positions.clone());
        B::rope(RopeInputs { interleaved, inverse, packed_heads, ..plain }).queries
    };
    recorded::<B, C, 1>([node], rotate(queries, inverse), move |gradient| {
        [rotate(gradient, !inverse)]
    })
}
