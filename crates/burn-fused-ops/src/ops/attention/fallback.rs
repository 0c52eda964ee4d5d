//! A host loop. Burn's own attention would need each sequence's pages gathered and padded first.

use super::{
    AttentionInputs, AttentionOps, AttentionOptions, RaggedInputs,
    backend::{output_shape, tokens_and_heads},
};
use crate::{
    ops::kv_cache::{KvCacheConfig, KvStores},
    support::{
        arguments::MaybeFloat,
        flex::{FlexTensor, values},
    },
};
use burn::{
    backend::{Flex, TensorMetadata},
    tensor::{DType, TensorData},
};

impl AttentionOps for Flex {
    fn attend(
        stores: KvStores<Self>,
        inputs: AttentionInputs<Self>,
    ) -> (KvStores<Self>, FlexTensor) {
        let (stores, output, _) = Self::attend_with(stores, inputs, MaybeFloat::None);
        (stores, output)
    }

    fn attend_with(
        stores: KvStores<Self>,
        inputs: AttentionInputs<Self>,
        sinks: MaybeFloat<Self>,
    ) -> (KvStores<Self>, FlexTensor, FlexTensor) {
        let (cache @ KvCacheConfig { kv_heads, head_size, page_size, .. }, options) =
            (stores.config, inputs.options);
        let shape = output_shape(&inputs.queries.shape(), inputs.is_packed, &cache);
        let [tokens, heads] = tokens_and_heads(&shape, inputs.is_packed, &cache);
        let (queries, table, lengths) =
            (values::<f32>(inputs.queries), values(inputs.table), values::<i32>(inputs.lengths));
        let start = |start: i32| (start.max(0) as usize).min(tokens);
        let starts: Vec<usize> = match inputs.starts.get() {
            Some(starts) => values(starts).into_iter().map(start).collect(),
            None => (0..=tokens).collect(),
        };
        let sinks = sinks.get().map_or(vec![f32::NEG_INFINITY; heads], values);
        // What a query with no keys gives.
        let (mut mixed, mut logs) = (vec![0.0; shape.num_elements()], sinks.repeat(tokens));

        let tables = table.chunks(table.len() / lengths.len());
        for ((pages, length), &[first, end]) in tables.zip(lengths).zip(starts.array_windows()) {
            let length = (length.max(0) as usize).min(pages.len() * page_size);
            let visible = |token: usize| {
                let own = length.saturating_sub(end.saturating_sub(token + 1));
                let left_out = if options.prefix_only { token + 1 - first } else { 0 };
                let end = own.saturating_sub(left_out);
                own.saturating_sub(options.window.unwrap_or(own)).min(end)..end
            };
            let held = |position: usize| Some((position, slot(pages, position, &cache)?));
            let (positions, slots): (Vec<_>, Vec<_>) =
                (visible(first).start..length).filter_map(held).unzip();
            // FP8 is not rounded to the model's dtype on its way to the products.
            let cached = stores.gather(&slots, DType::F32).map(values::<f32>);
            for row in first * heads..end * heads {
                let (token, head) = (row / heads, row % heads);
                let [skipped, end] = [visible(token).start, visible(token).end]
                    .map(|bound| positions.partition_point(|&position| position < bound));
                let [keys, values] = cached.each_ref().map(|cached| {
                    let seen = &cached[skipped * kv_heads * head_size..end * kv_heads * head_size];
                    seen.chunks(head_size).skip(head * kv_heads / heads).step_by(kv_heads)
                });
                let query =
                    &queries[token * queries.len() / tokens + head * head_size..][..head_size];
                let output = &mut mixed[row * cache.value_size()..][..cache.value_size()];
                logs[row] = mix(query, keys, values, sinks[head], &options, output);
            }
        }
        let output =
            FlexTensor::from_data(TensorData::new(mixed, shape).convert_dtype(cache.dtype));
        (stores, output, FlexTensor::from_data(TensorData::new(logs, [tokens, heads])))
    }

    fn ragged_attention(inputs: RaggedInputs<Self>) -> (FlexTensor, FlexTensor) {
        let ([tokens, heads, head_size], [_, kv_heads, value_size]) =
            (inputs.queries.shape().dims(), inputs.values.shape().dims());
        let (dtype, options) = (inputs.queries.dtype(), inputs.options);
        let [queries, keys, held] = [inputs.queries, inputs.keys, inputs.values].map(values::<f32>);
        let start = |start: i32| (start.max(0) as usize).min(tokens);
        let starts: Vec<usize> = values(inputs.starts).into_iter().map(start).collect();
        let mut mixed = vec![0.0; tokens * heads * value_size];
        let mut logs = vec![f32::NEG_INFINITY; tokens * heads];
        for &[first, end] in starts.array_windows() {
            for row in first * heads..end * heads {
                let (end, head) = (row / heads + 1, row % heads);
                let start = end.saturating_sub(options.window.unwrap_or(end)).max(first);
                let [keys, values] =
                    [(&keys, head_size), (&held, value_size)].map(|(all, size)| {
                        let seen = &all[start * kv_heads * size..end * kv_heads * size];
                        seen.chunks(size).skip(head * kv_heads / heads).step_by(kv_heads)
                    });
                let (query, output) =
                    (&queries[row * head_size..][..head_size], &mut mixed[row * value_size..]);
                logs[row] = mix(
                    query,
                    keys,
                    values,
                    f32::NEG_INFINITY,
                    &options,
                    &mut output[..value_size],
                );
            }
        }
        let output = TensorData::new(mixed, [tokens, heads, value_size]).convert_dtype(dtype);
        (
            FlexTensor::from_data(output),
            FlexTensor::from_data(TensorData::new(logs, [tokens, heads])),
        )
    }
}

fn slot(pages: &[i32], position: usize, cache: &KvCacheConfig) -> Option<i32> {
    let KvCacheConfig { pages: count, page_size, .. } = *cache;
    let page = usize::try_from(pages[position / page_size]).ok().filter(|&page| page < count)?;
    i32::try_from(page * page_size + position % page_size).ok()
}

/// Returns the log-sum-exp.
fn mix<'a>(
    query: &[f32],
    keys: impl Iterator<Item = &'a [f32]>,
    values: impl Iterator<Item = &'a [f32]>,
    sink: f32,
    options: &AttentionOptions,
    output: &mut [f32],
) -> f32 {
    let score = |key: &[f32]| {
        let score = query.iter().zip(key).map(|(left, right)| left * right).sum::<f32>()
            * options.scale_for(query.len());
        options.soft_cap.map_or(score, |cap| cap * (score / cap).tanh())
    };
    let scores: Vec<f32> = keys.map(score).collect();
    let max = scores.iter().copied().fold(sink.max(f32::MIN), f32::max);
    // In f64, since one running f32 sum would lose more over a long context than a GPU's many do.
    let mut sums = vec![0.0; output.len()];
    let mut total = if sink == max { 1.0 } else { f64::from((sink - max).exp()) };
    for (score, value) in scores.iter().zip(values) {
        let weight = f64::from((score - max).exp());
        sums.iter_mut().zip(value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
        total += weight;
    }
    for (output, sum) in output.iter_mut().zip(sums) {
        *output = if total == 0.0 { 0.0 } else { (sum / total) as f32 };
    }
    (f64::from(max) + total.ln()) as f32
}
