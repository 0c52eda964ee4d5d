use super::ops::*;
use crate::{
    KvCacheConfig,
    ops::flex::{
        rows::{FlexTensor, rewrite_rows, values},
        stores::gather,
    },
};
use burn::{backend::Flex, tensor::DType};

impl AttentionOps for Flex {
    fn attend(
        key_store: FlexTensor,
        value_store: FlexTensor,
        queries: FlexTensor,
        table: FlexTensor,
        lengths: FlexTensor,
        settings: Settings,
    ) -> (FlexTensor, FlexTensor, FlexTensor) {
        let KvCacheConfig { kv_heads, head_size, dtype, fp8_scales, .. } = settings.cache;
        let (queries, table, lengths) =
            (values::<f32>(queries), values(table), values::<i32>(lengths));
        let sequences = queries.chunks(queries.len() / lengths.len());
        let mut mixed = Vec::new();
        for ((queries, pages), length) in
            sequences.zip(table.chunks(table.len() / lengths.len())).zip(&lengths)
        {
            let slots = seen_slots(pages, *length, &settings);
            // FP8 is not rounded to the model's dtype on its way to the products.
            let (shape, held) =
                ([slots.len(), kv_heads, head_size], fp8_scales.map_or(dtype, |_| DType::F32));
            let cached = gather([&key_store, &value_store], &slots, settings.layout, shape, held)
                .map(values::<f32>);
            for (head, query) in queries.chunks(head_size).take(settings.heads).enumerate() {
                let [keys, values] = cached.each_ref().map(|heads| {
                    heads.chunks(head_size).skip(head * kv_heads / settings.heads).step_by(kv_heads)
                });
                mixed.extend(mix(query, keys, values, &settings));
            }
        }
        let output = rewrite_rows(FlexTensor::zeros(settings.shape, dtype), |index, row| {
            row.copy_from_slice(&mixed[index * row.len()..][..row.len()]);
        });
        (key_store, value_store, output)
    }
}

fn seen_slots(pages: &[i32], length: i32, settings: &Settings) -> Vec<i32> {
    let KvCacheConfig { pages: count, page_size, .. } = settings.cache;
    let end = (length.max(0) as usize).min(pages.len() * page_size);
    let slot = |token: usize| {
        let page = usize::try_from(pages[token / page_size]).ok().filter(|&page| page < count)?;
        i32::try_from(page * page_size + token % page_size).ok()
    };
    (end.saturating_sub(settings.options.window.unwrap_or(end))..end).filter_map(slot).collect()
}

fn mix<'a>(
    query: &[f32],
    keys: impl Iterator<Item = &'a [f32]>,
    values: impl Iterator<Item = &'a [f32]>,
    settings: &Settings,
) -> Vec<f32> {
    let score = |key: &[f32]| {
        let score =
            query.iter().zip(key).map(|(left, right)| left * right).sum::<f32>() * settings.scale();
        settings.options.soft_cap.map_or(score, |cap| cap * (score / cap).tanh())
    };
    let scores: Vec<f32> = keys.map(score).collect();
    let peak = scores.iter().copied().fold(f32::MIN, f32::max);
    // In f64, since one running f32 sum would lose more over a long context than a GPU's many do.
    let (mut sums, mut total) = (vec![0.0; query.len()], 0.0);
    for (score, value) in scores.iter().zip(values) {
        let weight = f64::from((score - peak).exp());
        sums.iter_mut().zip(value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
        total += weight;
    }
    sums.into_iter().map(|sum| if total == 0.0 { 0.0 } else { (sum / total) as f32 }).collect()
}
