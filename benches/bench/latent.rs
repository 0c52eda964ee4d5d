//! Absorbed latent attention for one new token, as DeepSeek V3 has it, on shuffled pages.

use crate::{
    inputs::{DTYPE, check_rows, checked_rows, random, sets_of},
    recorder::{Case, Recorder},
    timing::graph_time_in_place,
};
use anyhow::{Context, Result};
use burn::tensor::{DType, Int, Tensor};
use burn_fused_ops::{nn::RopeConfig, *};
use fused_ops_reference::{Scoring, attend};
use fused_ops_workspace::tensors::format_of;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

const LATENT: usize = 512;
const ROTARY: usize = 64;
const PAGE_SIZE: usize = 64;
const LENGTH: usize = 4096;

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let mut shapes =
        [16, 128].into_iter().flat_map(|heads| [1, 16, 64].map(|batch| (heads, batch)));
    shapes.try_for_each(|(heads, batch)| time_case(recorder, heads, batch))
}

fn time_case(recorder: &mut Recorder, heads: usize, batch: usize) -> Result<()> {
    let (name, device) =
        (format!("mla bfloat16 {heads}x{batch}x{LENGTH}"), &recorder.device.clone());
    if !recorder.wants_in(&name, DTYPE) {
        return Ok(());
    }
    let (slots, scale) = (batch * LENGTH, 192f32.sqrt().recip());
    let config = KvCacheConfig::latent([slots / PAGE_SIZE, PAGE_SIZE], [LATENT, ROTARY], DTYPE);
    let ints = |values: &[i32]| Tensor::<1, Int>::from_data(values, (device, DType::I32));
    let mut table = Vec::from_iter(0..config.pages as i32);
    table.shuffle(&mut StdRng::seed_from_u64(0));
    let pages = Pages::new(
        ints(&table).reshape([batch, LENGTH / PAGE_SIZE]),
        ints(&vec![LENGTH as i32; batch]),
    );
    let rope = RopeConfig::new(ROTARY, 1).init(device)?;
    let filled = || {
        let mut cache = KvCache::new(config, device).expect("the device has room for this cache");
        let (parts, all) = (
            [ROTARY, ROTARY, LATENT].map(|width| random([slots, 1, width], device)),
            ints(&Vec::from_iter(0..slots as i32)),
        );
        rope.forward_latent_cached(parts, all.zeros_like(), &mut cache, all);
        (cache, random([batch, heads, LATENT + ROTARY], device))
    };
    let ((mut cache, queries), options) = (filled(), AttentionOptions::default().with_scale(scale));
    recorder.warm_up_with(batch, |rows| {
        let own = Pages::new(
            pages.table.clone().narrow(0, 0, rows),
            pages.lengths.clone().narrow(0, 0, rows),
        );
        cache.attend(queries.clone().narrow(0, 0, rows), &own, options)
    })?;

    // The first few heads of the first sequence.
    let slot =
        |token: usize| table[token / PAGE_SIZE] * PAGE_SIZE as i32 + (token % PAGE_SIZE) as i32;
    let held: Vec<f32> =
        cache.gather(ints(&Vec::from_iter((0..LENGTH).map(slot)))).0.into_data().iter().collect();
    let seen = Vec::from_iter(held.chunks(LATENT + ROTARY).map(|key| [key, &key[..LATENT]]));
    let scoring = Scoring { weights: format_of(DTYPE), ..Scoring::new(scale) };
    let want =
        Vec::from_iter(checked_rows(&queries).iter().map(|query| attend(query, &seen, scoring).0));

    let bytes = (slots * (LATENT + ROTARY) + batch * heads * (2 * LATENT + ROTARY)) * DTYPE.size();
    let mut time = |plan: Plan| {
        let options = options.with_plan(plan);
        check_rows(&cache.attend(queries.clone(), &pages, options), want.iter().cloned())
            .with_context(|| format!("{name}, {plan}"))?;
        graph_time_in_place(device, sets_of(bytes, filled), |(mut cache, queries)| {
            cache.attend(queries.clone(), &pages, options);
            (cache, queries)
        })
    };
    let mut case = Case::new(name.clone(), time(Plan::default())?, bytes);
    case.time_plans(recorder.swept(Plan::for_attention(device)), time)?;
    recorder.record(&case)
}
