//! Attention with the heads of Llama 3 8B, on shuffled pages.

use crate::{
    inputs::{DTYPE, check_rows, checked_rows, random, sets_of},
    recorder::{Case, Recorder},
    timing::graph_time_in_place,
};
use anyhow::{Context, Result};
use burn::tensor::{DType, Int, Tensor, TensorData};
use burn_fused_models::PAGE_SIZE;
use burn_fused_ops::{nn::RopeConfig, *};
use fused_ops_reference::{Scoring, attend};
use fused_ops_workspace::{layer_shape::LayerShape, tensors::weights_of};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

/// Sequences, their new tokens, and their cached ones.
const PREFILLS: [[usize; 3]; 6] =
    [[1, 512, 0], [1, 4096, 0], [1, 16_384, 0], [8, 512, 0], [1, 512, 16_384], [16, 4, 4096]];

struct Shape {
    name: String,
    lengths: Vec<usize>,
    /// Of each sequence, if the queries are ragged.
    new: Option<usize>,
    fp8: bool,
}

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let mut shapes = Vec::new();
    for (dtype, fp8) in [("bfloat16", false), ("fp8", true)] {
        for [batch, context] in [[1, 1024], [1, 32_768], [16, 1024], [64, 1024], [64, 4096]] {
            let name = format!("attention {dtype} {batch}x{context}");
            shapes.push(Shape { name, lengths: vec![context; batch], new: None, fp8 });
        }
    }
    // The long sequence comes last, where it would start latest.
    for (kind, lengths) in
        [("even", vec![1024; 256]), ("skewed", [vec![514; 255], vec![131_072]].concat())]
    {
        shapes.push(Shape {
            name: format!("attention bfloat16 256 rows, {kind}"),
            lengths,
            new: None,
            fp8: false,
        });
    }
    for [batch, new, cached] in PREFILLS {
        let name = format!("prefill bfloat16 {batch}x{new}+{cached}");
        shapes.push(Shape { name, lengths: vec![new + cached; batch], new: Some(new), fp8: false });
    }
    shapes.into_iter().try_for_each(|shape| time_case(recorder, shape))
}

fn time_case(recorder: &mut Recorder, Shape { name, lengths, new, fp8 }: Shape) -> Result<()> {
    if !recorder.wants_in(&name, DTYPE) {
        return Ok(());
    }
    let (device, batch) = (&recorder.device.clone(), lengths.len());
    let shape @ LayerShape { heads, kv_heads, head_size, .. } = LayerShape::like_llama3(4096);
    let needs = lengths.iter().map(|length| length.div_ceil(PAGE_SIZE));
    let mut config = shape.cache(needs.clone().sum(), DTYPE);
    // A power of two, so that what is gathered for the check is exactly what is held.
    config.fp8_scales = fp8.then_some([0.125; 2]);
    let (tokens, slots) = (batch * new.unwrap_or(1), config.pages * PAGE_SIZE);
    let plans = match new {
        Some(_) => Plan::for_prefill(tokens, &config, device),
        None => {
            let described = HeadShape::new(heads, RopeConfig::new(head_size, 1), config);
            let described =
                described.with_packed(false).with_attention(AttentionOptions::default());
            recorder.warm_up(&Workload::new(DTYPE, batch, batch).with_heads(described))?;
            Plan::for_attention(device)
        }
    };

    let mut free: Vec<u32> = (0..config.pages as u32).collect();
    free.shuffle(&mut StdRng::seed_from_u64(0));
    let tables: Vec<Vec<u32>> = needs.map(|need| free.drain(..need).collect()).collect();
    let starts: Vec<usize> = (0..=batch).map(|sequence| sequence * new.unwrap_or(1)).collect();
    let mut pages = Pages::ragged(&tables, &lengths, &starts, &config, device)?;
    pages.starts.take_if(|_| new.is_none());
    let ints = |values: Vec<i32>| {
        let len = values.len();
        Tensor::<1, Int>::from_data(TensorData::new(values, [len]), (device, DType::I32))
    };
    let filled = || {
        let mut cache = KvCache::new(config, device).expect("the device has room for this cache");
        let [keys, values] = [(); 2].map(|()| random([slots, kv_heads, head_size], device));
        cache.write(keys, values, ints((0..slots as i32).collect()));
        (cache, random([tokens, heads, head_size], device))
    };

    // The first four heads of the last token, which share its first key head.
    let (mut cache, queries) = filled();
    let slot = |token: usize| {
        (tables[batch - 1][token / PAGE_SIZE] as usize * PAGE_SIZE + token % PAGE_SIZE) as i32
    };
    let held = <[_; 2]>::from(cache.gather(ints((0..lengths[batch - 1]).map(slot).collect())))
        .map(|heads| heads.narrow(1, 0, 1).into_data().iter().collect::<Vec<f32>>());
    let seen: Vec<[&[f32]; 2]> =
        held[0].chunks(head_size).zip(held[1].chunks(head_size)).map(<[_; 2]>::from).collect();
    let last = |tensor: Tensor<3>| tensor.narrow(0, tokens - 1, 1);
    let scoring = Scoring {
        weights: weights_of(plans[0], DTYPE),
        ..Scoring::new((head_size as f32).sqrt().recip())
    };
    let want: Vec<_> = checked_rows(&last(queries.clone()))
        .iter()
        .map(|query| attend(query, &seen, scoring).0)
        .collect();

    let cached = 2 * lengths.iter().sum::<usize>() * kv_heads * if fp8 { 1 } else { DTYPE.size() };
    let bytes = (cached + 2 * tokens * heads * DTYPE.size()) * head_size;
    let mut time = |plan: Plan| {
        let options = AttentionOptions::default().with_plan(plan);
        check_rows(&last(cache.attend(queries.clone(), &pages, options)), want.iter().cloned())
            .with_context(|| format!("{name}, {plan}"))?;
        graph_time_in_place(device, sets_of(bytes, filled), |(mut cache, queries)| {
            cache.attend(queries.clone(), &pages, options);
            (cache, queries)
        })
    };
    let mut case = Case::new(name.clone(), time(Plan::default())?, bytes);
    // A token at a time, a long prompt would take minutes.
    let is_quick = |plan: &Plan| tokens <= 512 || plan.to_string().starts_with("prefill");
    case.time_plans(recorder.swept(plans.into_iter().filter(is_quick).collect()), time)?;
    recorder.record(&case)
}
