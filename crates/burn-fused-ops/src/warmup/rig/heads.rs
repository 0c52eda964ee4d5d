use super::{Parts, Trial, Written, unwritten_like};
use crate::{nn::RopeConfig, *};
use burn::tensor::{Device, Tensor};

pub fn rope(shape: HeadShape, workload: &Workload, device: &Device) -> Result<Parts, Error> {
    let HeadShape { query_heads, cache: config, packed, .. } = shape;
    let KvCacheConfig { kv_heads, head_size, .. } = config;
    // More than one row, so that the table has a stride.
    let rope = RopeConfig { max_positions: 2, ..shape.rope }.init(device)?;
    let mut cache = KvCache::new(KvCacheConfig { pages: 2, ..config }, device)?;
    let mut heads = PackedQkv::new(query_heads, kv_heads);
    if shape.norms {
        let weight = || Tensor::empty([head_size], (device, workload.weight_dtype));
        heads =
            heads.with_norms(weight(), weight(), NormOptions::new(1e-6).with_gemma(shape.gemma));
    }

    let call = move |Trial { input, form, .. }: Trial| {
        let [tokens, _] = input.dims();
        // Tokens must not share a slot, so these have none.
        let slots = from_host::ints(vec![-1; tokens], [tokens], &input.device());
        let positions = slots.clone();
        match (form, packed) {
            (0, _) => return Written::floats(cache.gather(slots).0),
            (1, true) => return Written::floats(rope.forward_packed(input, &heads, positions)),
            (_, true) => {
                let qkv = rope.forward_packed_cached(input, &heads, positions, &mut cache, slots);
                return Written::floats(qkv);
            }
            _ => {}
        }
        let [queries, keys, values] = [query_heads, kv_heads, kv_heads]
            .map(|heads| unwritten_like([tokens, heads, head_size], &input));
        let _sharers = (form % 2 == 0).then(|| [queries.clone(), keys.clone()]);
        Written::floats(match form {
            1 | 2 => rope.forward_queries(queries, positions),
            3 | 4 => rope.forward(queries, keys, positions).0,
            5 | 6 => rope.forward_cached([queries, keys, values], positions, &mut cache, slots).0,
            _ => {
                cache.write(keys, values, slots.clone());
                cache.gather(slots).0
            }
        })
    };
    let (width, forms) =
        if packed { ((query_heads + 2 * kv_heads) * head_size, 3) } else { (1, 8) };
    Ok(Parts { key: None, width, forms, call: Box::new(call) })
}

/// The tokens of each sequence that attention is timed on. A few sequences have longer ones, since
/// every plan splits a short one alike, and noise would choose for the long ones.
fn context(sequences: usize) -> usize {
    (16_384 / sequences).max(1024)
}

/// Sequences share pages once these many bytes of keys are taken, which outgrows any card's cache.
const KEY_BYTES: usize = 64 << 20;
/// Calls take turns with these many tables, or a small batch would find its pages in that cache.
const TABLES: usize = 4;

pub fn attention(
    shape: HeadShape,
    options: AttentionOptions,
    workload: &Workload,
    device: &Device,
) -> Result<Parts, Error> {
    let HeadShape { query_heads, cache: config, packed, .. } = shape;
    let KvCacheConfig { kv_heads, head_size, page_size, dtype, .. } = config;
    let is_tuned = options.plan == Plan::default();
    let key = Some(options.key(query_heads, &config)?).filter(|_| is_tuned);
    let each = move |rows: usize| context(rows).div_ceil(page_size);
    let most_rows = workload.max_batch.next_power_of_two();
    let element_bytes = if config.fp8_scales.is_some() { 1 } else { dtype.size() };
    let affordable = KEY_BYTES.div_ceil(page_size * kv_heads * head_size * element_bytes);
    let count = affordable.min(TABLES * each(most_rows) * most_rows);
    let mut cache = KvCache::new(KvCacheConfig { pages: count, ..config }, device)?;

    let mut known: Option<[Pages; TABLES]> = None;
    let call = move |Trial { input, plan, turn, .. }: Trial| {
        let ([rows, _], device) = (input.dims(), &input.device());
        // Made by the first call at each size, since a captured call cannot upload.
        known.take_if(|tables| tables[0].lengths.dims() != [rows]);
        let tables = known.get_or_insert_with(|| {
            let lengths = from_host::ints(vec![context(rows) as i32; rows], [rows], device);
            let len = rows * each(rows);
            std::array::from_fn(|index| {
                let table = (0..len).map(|page| ((index * len + page) % count) as i32).collect();
                Pages::new(from_host::ints(table, [rows, each(rows)], device), lengths.clone())
            })
        });
        let pages = &tables[turn % TABLES];
        let options = if is_tuned { options.with_plan(plan) } else { options };
        if packed {
            return Written::floats(cache.attend_packed(input, pages, options));
        }
        Written::floats(cache.attend(
            unwritten_like([rows, query_heads, head_size], &input),
            pages,
            options,
        ))
    };
    let width = (query_heads + 2 * kv_heads) * head_size;
    Ok(Parts { key, width, forms: 1, call: Box::new(call) })
}

pub fn upload() -> Parts {
    let call = |Trial { input, .. }: Trial| {
        Written::ints(crate::upload(&vec![0; input.dims()[0]], &input.device()))
    };
    Parts { key: None, width: 1, forms: 1, call: Box::new(call) }
}
