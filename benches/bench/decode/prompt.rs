//! From a prompt's ids to its first token, on the host's clock.

use super::{VOCAB, layer_shape, request, traffic};
use crate::{
    inputs::DTYPE,
    recorder::{Case, Recorder},
    timing::step_time,
};
use anyhow::{Context, Result, ensure};
use burn_fused_models::*;
use burn_fused_ops::*;

pub const LONGEST: usize = 131_072;
const CHUNK: usize = 4096;

/// Each case's name and tokens.
pub fn wanted(recorder: &Recorder, fp8: bool) -> Vec<(String, usize)> {
    let (kind, lengths) =
        if fp8 { ("fp8", &[CHUNK][..]) } else { ("bfloat16", &[CHUNK, LONGEST / 10, LONGEST][..]) };
    let cases = lengths.iter().map(|&tokens| (format!("prompt {kind} {tokens}"), tokens));
    cases.filter(|(name, _)| recorder.wants_in(name, DTYPE)).collect()
}

pub fn time(recorder: &mut Recorder, name: String, model: &Model, tokens: usize) -> Result<Case> {
    let workload = Workload::new(DTYPE, CHUNK, 1).with_slot_maps(true);
    recorder.warm_up_all(&layer_shape().describe(workload, model.is_fp8()))?;
    let (micros, scratch_bytes) = first_token(model, tokens, false)?;
    let mut case = Case::new(name, micros, traffic(model, 0));
    case.scratch_bytes = Some(scratch_bytes);
    if tokens == CHUNK {
        case.beside("invariant", first_token(model, tokens, true)?.0);
    }
    Ok(case)
}

/// Its time, and its scratch in bytes.
fn first_token(model: &Model, tokens: usize, batch_invariant: bool) -> Result<(f64, u64)> {
    let (device, pages) = (&model.embedding.val().device(), tokens.div_ceil(PAGE_SIZE));
    let config = DecoderConfig::new(SamplerConfig::new(VOCAB, 1), [pages, PAGE_SIZE])
        .with_prefill_tokens(CHUNK)
        .with_batch_invariant(batch_invariant);
    let mut decoder = Decoder::new(model.clone(), model.caches([pages; 2])?, config, device)?;
    decoder.warm_up_prompts(tokens, &WarmUpOptions::default(), |_| {})?;

    let ids = (0..tokens).map(|position| (position * 7919 % VOCAB) as u32).collect();
    let prompt = Prompt::new(ids).with_request(request(0));
    let run = || {
        // Or the row would find the prompt cached.
        decoder.stop(0)?;
        decoder.submit(0, &prompt)?;
        let mut next = Next::Prefilling;
        while next == Next::Prefilling {
            next = decoder.step()?[0];
        }
        ensure!(matches!(next, Next::Token(_)), "the prompt gave {next:?}");
        Ok(())
    };
    device.memory_cleanup();
    let usage = || device.memory_pool_usage().context("this device has no memory pool");
    let held = usage()?.bytes_in_use;
    let micros = step_time(if tokens > CHUNK { 1 } else { 11 }, run)?;
    Ok((micros, usage()?.bytes_reserved - held))
}
