use super::{Output, Parts, Trial, unwritten_like};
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
            (0, _) => return Output::of(cache.gather(slots).0),
            (1, true) => return Output::Float(rope.forward_packed(input, &heads, positions)),
            (_, true) => {
                let qkv = rope.forward_packed_cached(input, &heads, positions, &mut cache, slots);
                return Output::Float(qkv);
            }
            _ => {}
        }
        let [queries, keys, values] = [query_heads, kv_heads, kv_heads]
            .map(|heads| unwritten_like([tokens, heads, head_size], &input));
        let _sharers = (form % 2 == 0).then(|| [queries.clone(), keys.clone()]);
        Output::of(match form {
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

pub fn upload() -> Parts {
    let call = |Trial { input, .. }: Trial| {
        Output::Int(crate::upload(&vec![0; input.dims()[0]], &input.device()))
    };
    Parts { key: None, width: 1, forms: 1, call: Box::new(call) }
}
