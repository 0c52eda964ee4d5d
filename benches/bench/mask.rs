//! The mask works in place, so it is timed behind a copy, less the copy.

use crate::{
    inputs::{GROWTH_ROWS, GROWTH_VOCABS, LogitPool, checked_rows},
    limits::copy,
    recorder::{Case, Recorder},
    timing::graph_time,
};
use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_fused_ops::{MaskOptions, Plan, TopP, Workload, top_k_top_p};
use fused_ops_reference::{
    inputs::Logits,
    sampling::{Filters, Selection},
};

/// A name, and the k and p that its rows take in turn.
type Mode = (&'static str, &'static [(i32, f32)]);
const K: Mode = ("k", &[(20, 1.0)]);
const P: Mode = ("p", &[(0, 0.95)]);
const BOTH: Mode = ("k+p", &[(20, 0.95)]);
const MIXED: Mode = ("mixed", &[(20, 1.0), (0, 0.95), (20, 0.95), (0, 1.0)]);

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let device = &recorder.device.clone();
    for pool in [Logits::Peaked, Logits::Flat].map(|shape| LogitPool::new(shape, 151_936)) {
        for rows in [1, 16, 64, 256] {
            for mode in [K, P, BOTH] {
                let plans = recorder.swept(Plan::for_sampling([rows, pool.vocab], device));
                time_case(recorder, "mask", &pool, rows, mode, plans)?;
            }
        }
    }
    for pool in
        [32_000, 50_257, 151_936, 262_144].map(|vocab| LogitPool::new(Logits::Peaked, vocab))
    {
        for (rows, mode) in [(1, BOTH), (16, MIXED), (256, BOTH), (256, MIXED)] {
            time_case(
                recorder,
                "cube_dim",
                &pool,
                rows,
                mode,
                [128, 256, 512, 1024].map(Plan::with_cube_dim).into(),
            )?;
        }
    }
    for pool in GROWTH_VOCABS.map(|vocab| LogitPool::new(Logits::Peaked, vocab)) {
        time_case(recorder, "mask", &pool, GROWTH_ROWS, BOTH, Vec::new())?;
    }
    Ok(())
}

fn time_case(
    recorder: &mut Recorder,
    op: &str,
    pool: &LogitPool,
    rows: usize,
    (mode, settings): Mode,
    plans: Vec<Plan>,
) -> Result<()> {
    let (name, device) =
        (pool.case(&format!("{op} {mode}"), DType::F32, rows), &recorder.device.clone());
    if !recorder.wants(&name) {
        return Ok(());
    }
    recorder.warm_up(&Workload::new(DType::F32, rows, rows).with_mask(pool.vocab))?;
    let sets = pool.sets(rows, DType::F32, device);
    let settings: Vec<(i32, f32)> = settings.iter().copied().cycle().take(rows).collect();
    let options = options(&settings, device)?;
    let copy_time = graph_time(device, &sets, copy)?;
    let time = |plan: Plan| {
        let options = options.clone().with_plan(plan);
        let op = |logits: &Tensor<2>| top_k_top_p(copy(logits), &options);
        check(&sets[0], &op(&sets[0]), &settings).with_context(|| format!("{name}, {plan}"))?;
        Ok(graph_time(device, &sets, op)? - copy_time)
    };

    let mut case =
        Case::new(name.clone(), time(Plan::default())?, 2 * rows * pool.vocab * size_of::<f32>());
    case.beside("copy", copy_time);
    case.time_plans(plans, time)?;
    recorder.record(&case)
}

/// Leaves out a filter that is off in every row.
fn options(settings: &[(i32, f32)], device: &Device) -> Result<MaskOptions> {
    let (top_k, top_p): (Vec<i32>, Vec<f32>) = settings.iter().copied().unzip();
    let mut options = MaskOptions::default();
    if top_p.iter().any(|&p| p < 1.0) {
        options = options.with_top_p(TopP::new(&top_p, device)?);
    }
    if top_k.iter().any(|&k| k > 0) {
        options = options.with_top_k(Tensor::from_data(
            TensorData::new(top_k, [settings.len()]),
            (device, DType::I32),
        ));
    }
    Ok(options)
}

fn check(logits: &Tensor<2>, output: &Tensor<2>, settings: &[(i32, f32)]) -> Result<()> {
    for ((row, got), &(top_k, top_p)) in
        checked_rows(logits).iter().zip(checked_rows(output)).zip(settings)
    {
        let selection =
            Selection::new(row, Filters { top_k, top_p, ..Filters::OFF }).context("a dead row")?;
        let kept: Vec<u32> =
            (0..).zip(got).filter(|(_, logit)| logit.is_finite()).map(|(token, _)| token).collect();
        ensure!(
            selection.accepts(&kept),
            "kept {} tokens, not the best {}",
            kept.len(),
            selection.kept
        );
    }
    Ok(())
}
