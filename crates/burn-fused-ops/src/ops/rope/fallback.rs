//! A host loop, which rotates a packed projection in place. Burn's own ops would copy each part of it,
//! and cannot look up a position that is out of range.

use super::{
    HeadNorms, LatentInputs, MaybeKvStores, ROPE, RopeCache, RopeInputs, RopeOps, Rotated,
};
use crate::{
    ops::{
        kv_cache::{KvCacheOps, KvStores, KvWrite},
        rms_norm::NormOptions,
    },
    support::{
        arguments::MaybeFloat,
        check::as_matrix,
        flex::{FlexTensor, in_order, rewrite_rows, values},
        from_host::flat,
    },
};
use burn::backend::{Flex, TensorMetadata, ops::FloatTensorOps};

impl RopeOps for Flex {
    fn rope(inputs: RopeInputs<Self>) -> Rotated<Self> {
        let [table_rows, rotary] = as_matrix(&inputs.table.shape());
        let (table, positions) = (in_order(inputs.table), values::<i32>(inputs.positions));
        let angles = |token: usize| {
            let position =
                usize::try_from(positions[token]).ok().filter(|&position| position < table_rows)?;
            Some(&table.storage::<f32>()[position * rotary..][..rotary])
        };
        let norms = match inputs.norms {
            HeadNorms::None => None,
            HeadNorms::Some(query, key, options) => {
                Some(([query, key].map(values::<f32>), options))
            }
        };
        let rotate_head = |token: usize, head: &mut [f32], is_key: bool| {
            if let Some((weights, options)) = &norms {
                normalize_head(head, &weights[usize::from(is_key)], *options);
            }
            rotate(head, angles(token), inputs.interleaved, inputs.inverse);
        };
        let rotate_all = |tensor: FlexTensor, is_key: bool| {
            let heads = as_matrix(&tensor.shape())[0] / positions.len();
            rewrite_rows(tensor, |row, head| rotate_head(row / heads, head, is_key))
        };

        let keys = inputs.keys.get().map(|keys| rotate_all(keys, true));
        let (queries, to_cache) = if let Some([query_heads, kv_heads]) = inputs.packed_heads {
            let head_size = as_matrix(&inputs.queries.shape())[1] / (query_heads + 2 * kv_heads);
            let qkv = rewrite_rows(inputs.queries, |token, row| {
                let heads = row.chunks_mut(head_size).take(query_heads + kv_heads).enumerate();
                heads.for_each(|(index, head)| rotate_head(token, head, index >= query_heads));
            });
            let part =
                |first: usize| qkv.narrow(qkv.rank() - 1, first * head_size, kv_heads * head_size);
            let parts = (part(query_heads), part(query_heads + kv_heads));
            (qkv, Some(parts))
        } else {
            (rotate_all(inputs.queries, false), keys.clone().zip(inputs.values.get()))
        };

        let stores = match inputs.cache {
            RopeCache::None => MaybeKvStores::None,
            RopeCache::Some(stores, slots) => {
                let (keys, cached_values) =
                    ROPE.accept(to_cache.ok_or("a cache needs keys and values"));
                let slots = values::<i32>(slots).into_iter().enumerate();
                let slots =
                    slots.map(|(token, slot)| if angles(token).is_some() { slot } else { -1 });
                let write =
                    KvWrite::new(keys, cached_values, FlexTensor::from_data(flat(slots.collect())));
                MaybeKvStores::Some(Self::scatter_kv(stores, write))
            }
        };
        Rotated { queries, keys: MaybeFloat::new(keys), stores }
    }

    fn rope_latent(
        stores: KvStores<Self>,
        inputs: LatentInputs<Self>,
    ) -> (KvStores<Self>, FlexTensor, FlexTensor) {
        let LatentInputs { queries, keys, latents, table, positions, slots, interleaved } = inputs;
        let in_table = 0..i32::try_from(table.shape()[0]).unwrap_or(i32::MAX);
        let slots = values::<i32>(slots).into_iter().zip(values(positions.clone()));
        let slots =
            slots.map(|(slot, position)| if in_table.contains(&position) { slot } else { -1 });
        let slots = FlexTensor::from_data(flat(slots.collect()));
        let [queries, keys] = [queries, keys].map(|heads| {
            Self::rope(RopeInputs {
                interleaved,
                ..RopeInputs::new(heads, table.clone(), positions.clone())
            })
            .queries
        });
        let rows = Self::float_cat(vec![latents, keys.clone()], keys.rank() - 1);
        (Self::scatter_kv(stores, KvWrite::new(rows.clone(), rows, slots)), queries, keys)
    }
}

fn normalize_head(row: &mut [f32], weight: &[f32], options: NormOptions) {
    let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
    let factor = (squares / row.len() as f64 + f64::from(options.epsilon)).sqrt().recip();
    for (value, weight) in row.iter_mut().zip(weight) {
        let normed = (f64::from(*value) * factor) as f32;
        *value = normed * if options.gemma { 1.0 + weight } else { *weight };
    }
}

/// `angles` is the position's row of the table, if it has one.
fn rotate(head: &mut [f32], angles: Option<&[f32]>, interleaved: bool, inverse: bool) {
    let Some(angles) = angles else { return head.fill(f32::NAN) };
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for (pair, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
        let sin = if inverse { -sin } else { *sin };
        let (first, second) =
            if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + sines.len()) };
        (head[first], head[second]) =
            (head[first] * cos - head[second] * sin, head[second] * cos + head[first] * sin);
    }
}
