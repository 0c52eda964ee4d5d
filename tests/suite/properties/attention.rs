use super::draw::*;
use crate::{
    attention::{Case, tensor_core_head},
    support::*,
};
use burn::tensor::Device;
use burn_fused_ops::{AttentionOptions, KvCacheConfig};
use rand::{RngExt, seq::IndexedRandom};

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; attention_holds, prefill_holds);
}

fn attention_holds(device: &Device) {
    holds(device, false);
}

fn prefill_holds(device: &Device) {
    holds(device, true);
}

/// Each draw runs twice: on a cache of noise, and with NaN in every slot that no query may see.
fn holds(device: &Device, is_ragged: bool) {
    for_each_draw(device, |draw| {
        let config = config(draw);
        let lengths: Vec<i32> = (0..draw.size(4)).map(|_| draw.rng.random_range(0..200)).collect();
        let mut options = AttentionOptions::default();
        options.window = draw.rng.random::<bool>().then(|| draw.size(100));
        options.soft_cap = *[None, None, Some(0.05), Some(30.0)].choose(&mut draw.rng).unwrap();
        options.scale = draw.rng.random::<bool>().then(|| draw.rng.random_range(0.01..0.3));
        let mut case = Case::new(config, draw.size(9), &lengths, device);
        if is_ragged {
            let count = |&length: &i32| draw.rng.random_range(0..=length.min(24));
            let counts: Vec<i32> = [1].into_iter().chain(lengths[1..].iter().map(count)).collect();
            case = case.with_queries(&counts);
        }
        let sink = |_| draw.rng.random_range(-4.0..4.0);
        case.sinks =
            Some((0..case.queries.dims()[1]).map(sink).collect()).filter(|_| draw.seed % 2 == 1);
        case.queries = draw.view(&read(case.queries.clone()), case.queries.dims());
        let plans = [draw.plan(case.plans())];
        case.check(options, &plans);
        fill_unseen_with_nan(&mut case, options.window);
        case.check(options, &plans);
    });
}

fn config(draw: &mut Draw) -> KvCacheConfig {
    let awkward = [1, 13, 18, 80, 1024].get(draw.seed as usize).copied();
    // Whole multiples of this have a kernel of their own.
    let step = if draw.rng.random() { tensor_core_head(draw.device) } else { 1 };
    let heads = [draw.size(3), awkward.unwrap_or_else(|| draw.size(300).next_multiple_of(step))];
    let mut config = KvCacheConfig::new([1, draw.size(256)], heads, draw.dtype);
    config.fp8_scales = draw.rng.random::<bool>().then_some([0.05, 0.1]);
    config
}

fn fill_unseen_with_nan(case: &mut Case, window: Option<usize>) {
    let KvCacheConfig { pages, page_size, kv_heads, head_size, dtype, .. } = case.cache.config();
    let mut seen = vec![false; pages * page_size];
    for token in 0..case.queries.dims()[0] {
        case.seen(token, window).into_iter().for_each(|slot| seen[slot] = true);
    }
    let unseen: Vec<i32> =
        (0..).zip(seen).filter(|(_, seen)| !seen).map(|(slot, _)| slot).collect();
    let device = &case.queries.device();
    let nan = tensor(&vec![vec![NAN; head_size]; unseen.len() * kv_heads], dtype, device);
    let nan = nan.reshape([unseen.len(), kv_heads, head_size]);
    case.cache.write(nan.clone(), nan, i32s(&unseen, device));
}
