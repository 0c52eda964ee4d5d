use super::{
    rows::{FlexTensor, packed, rewrite_rows, values},
    stores,
};
use crate::{
    check::as_matrix,
    host::layers,
    ops::{MaybeFloat, MaybeInt, Placement, RopeSettings, RopeSources, Rotated},
};
use burn::backend::{Flex, TensorMetadata};

pub fn rope(
    rotated: Rotated<Flex>,
    sources: RopeSources<Flex>,
    settings: RopeSettings,
) -> Rotated<Flex> {
    let [table_rows, rotary] = as_matrix(&sources.table.shape());
    let table = packed(sources.table);
    let positions = values::<i32>(sources.positions);
    let angles = |token: usize| {
        let position =
            usize::try_from(positions[token]).ok().filter(|&position| position < table_rows)?;
        Some(&table.storage::<f32>()[position * rotary..][..rotary])
    };
    let weights =
        [sources.query_weight, sources.key_weight].map(|weight| weight.get().map(values::<f32>));
    let turn = |token: usize, head: &mut [f32], is_key: bool| {
        if let Some((weight, norm)) = weights[usize::from(is_key)].as_ref().zip(settings.norm) {
            layers::rms_norm(head, weight, norm);
        }
        layers::rotate(head, angles(token), settings.interleaved);
    };
    let turn_all = |tensor: FlexTensor, is_key: bool| {
        let heads = as_matrix(&tensor.shape())[0] / positions.len();
        rewrite_rows(tensor, |row, head| turn(row / heads, head, is_key))
    };

    let Rotated { queries, keys, key_store, value_store } = rotated;
    let keys = keys.get().map(|keys| turn_all(keys, true));
    let (queries, to_cache) = if let Some([query_heads, kv_heads]) = settings.packed_heads {
        let head_size = as_matrix(&queries.shape())[1] / (query_heads + 2 * kv_heads);
        let qkv = rewrite_rows(queries, |token, row| {
            let heads = row.chunks_mut(head_size).take(query_heads + kv_heads).enumerate();
            heads.for_each(|(index, head)| turn(token, head, index >= query_heads));
        });
        let part =
            |first: usize| qkv.narrow(qkv.rank() - 1, first * head_size, kv_heads * head_size);
        let parts = [query_heads, query_heads + kv_heads].map(part);
        (qkv, Some(parts))
    } else {
        (turn_all(queries, false), keys.clone().zip(sources.values.get()).map(<[_; 2]>::from))
    };

    let mut stores = key_store.get().zip(value_store.get()).map(<[_; 2]>::from);
    if let (Some(written), Some(slots), Some(layout)) =
        (to_cache, sources.slots.get(), settings.stores)
    {
        let slots = values(slots).into_iter().enumerate();
        let slots: Vec<i32> =
            slots.map(|(token, slot)| if angles(token).is_some() { slot } else { -1 }).collect();
        stores = stores
            .map(|stores| stores::scatter(stores, written, &slots, layout, Placement::DIRECT));
    }
    let [key_store, value_store] =
        stores.map_or([None, None], |stores| stores.map(Some)).map(MaybeInt::new);
    Rotated { queries, keys: MaybeFloat::new(keys), key_store, value_store }
}
