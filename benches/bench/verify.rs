//! Rejection sampling of a chain of drafts. The drafter's logits are the target's with noise, unfiltered.

use crate::{
    inputs::{LogitPool, checked_rows},
    recorder::{Case, Recorder},
    timing::graph_time,
};
use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_fused_ops::{Drafts, Plan, Request, Sampler, SamplerConfig, Verified, Workload};
use fused_ops_reference::{
    inputs::Logits,
    sampling::{Filters, Selection},
};

const VOCAB: usize = 151_936;
const DRAFTS: usize = 4;
const FILTERS: Filters = Filters { temperature: 0.8, min_p: 0.0, top_k: 50, top_p: 0.95 };

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let (pool, device) = (LogitPool::new(Logits::Peaked, VOCAB), &recorder.device.clone());
    let warm = Request::default().with_temperature(FILTERS.temperature);
    let request = warm.clone().with_top_k(FILTERS.top_k).with_top_p(FILTERS.top_p);
    for rows in [1, 16, 64] {
        let (name, positions) =
            (format!("verify float32 {rows}x{DRAFTS}x{VOCAB}"), rows * (DRAFTS + 1));
        if !recorder.wants(&name) {
            continue;
        }
        let config = SamplerConfig::new(VOCAB, rows);
        recorder.warm_up(&Workload::new(DType::F32, positions, positions).with_sampler(config))?;
        let mut drafter = seeded(SamplerConfig::new(VOCAB, rows * DRAFTS), &warm, device)?;
        let set = |logits: Tensor<2>| (logits.clone(), draft(&mut drafter, logits, rows));
        let sets: Vec<_> = pool.sets(positions, DType::F32, device).into_iter().map(set).collect();
        let time = |plan: Plan| {
            let mut sampler = seeded(config.with_plan(plan), &request, device)?;
            let mut verify = |(logits, drafts): &(Tensor<2>, Drafts)| {
                sampler.verify(logits.clone(), drafts.clone())
            };
            check(&sets[0], verify(&sets[0])).with_context(|| name.clone())?;
            graph_time(device, &sets, |set| verify(set).tokens)
        };
        let mut case =
            Case::new(name.clone(), time(Plan::default())?, positions * VOCAB * size_of::<f32>());
        case.time_plans(recorder.swept(Plan::for_sampling([positions, VOCAB], device)), time)?;
        recorder.record(&case)?;
    }
    Ok(())
}

fn seeded(config: SamplerConfig, request: &Request, device: &Device) -> Result<Sampler> {
    let mut sampler = Sampler::new(config, device)?;
    (0..config.slots)
        .try_for_each(|slot| sampler.set_request(slot, &request.clone().with_seed(slot as u64)))?;
    Ok(sampler)
}

fn draft(drafter: &mut Sampler, logits: Tensor<2>, rows: usize) -> Drafts {
    let logits = logits.reshape([rows, DRAFTS + 1, VOCAB]).narrow(1, 0, DRAFTS);
    let logits = logits.random_like(Distribution::Normal(0.0, 1.0)) + logits;
    let probabilities = drafter.probabilities(logits.clone()).values.reshape([rows, DRAFTS, VOCAB]);
    Drafts::new(drafter.sample(logits).tokens.reshape([rows, DRAFTS]))
        .with_probabilities(probabilities)
}

/// The first chain must emit kept tokens, of which all but the last are its drafts.
fn check((logits, drafts): &(Tensor<2>, Drafts), verified: Verified) -> Result<()> {
    let (tokens, drafts) = (
        verified.tokens.try_into_vec_as::<i32>()?,
        drafts.tokens.clone().try_into_vec_as::<i32>()?,
    );
    let counts = verified.counts.try_into_vec_as::<u32>()?;
    ensure!(!counts.contains(&0), "a row emitted nothing");
    let tokens = &tokens[..counts[0] as usize];
    ensure!(drafts.starts_with(&tokens[..tokens.len() - 1]), "a token follows a rejected draft");
    for (row, &token) in checked_rows(logits).iter().zip(tokens) {
        let selection = Selection::new(row, FILTERS).context("a dead row")?;
        ensure!(selection.may_draw(token as u32), "emitted {token}, which is not kept");
    }
    Ok(())
}
