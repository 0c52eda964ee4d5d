//! Launches every kernel of the library, in every plan that warm-up would time, on the device that
//! `FUSED_OPS_DEVICE` names. `scripts/check_kernels.py` runs it on a stub driver, and inspects them.
//!
//! `FUSED_OPS_QUICK` keeps it to bf16. Given a folder, it instead warms up a few ops with the kernel cache there.

use anyhow::{Result, bail, ensure};
use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Tensor};
use burn_fused_ops::{nn::RopeConfig, *};
use fused_ops_workspace::{cli::exit, device::Chosen, layer_shape::LayerShape};
use std::{path::Path, process::ExitCode};

const VOCAB: usize = 128_256;

fn main() -> ExitCode {
    exit(match std::env::args_os().nth(1) {
        Some(folder) => with_kernel_cache(folder.as_ref()),
        None => Chosen::from_env().and_then(|Chosen { device, .. }| {
            let dtypes = [DType::BF16, DType::F16, DType::F32];
            let count =
                if std::env::var_os("FUSED_OPS_QUICK").is_some() { 1 } else { dtypes.len() };
            dtypes.into_iter().take(count).try_for_each(|dtype| every_kernel(dtype, &device))
        }),
    })
}

fn with_kernel_cache(folder: &Path) -> Result<()> {
    enable_kernel_cache(Some(folder))?;
    let workload = Workload::new(DType::BF16, 4, 4)
        .with_softmax(1000, false)
        .with_norm(256, false)
        .with_fp8_linear([256, 256]);
    let options = WarmUpOptions::default().with_cache(folder.join("tuning.json"));
    let mut steps = Vec::new();
    runs_nothing(warm_up(&workload, &options, &Chosen::from_env()?.device, |step| {
        steps.push((step.done, step.total));
    }))?;
    let total = steps.len();
    ensure!(steps.iter().copied().eq((0..total).map(|done| (done, total))), "progress: {steps:?}");
    Ok(())
}

/// The stub driver leaves every output unwritten, which the last step of a warm-up must notice.
fn runs_nothing(outcome: Result<WarmUpReport, Error>) -> Result<()> {
    match outcome {
        Err(Error::WrongAnswer(_)) => Ok(()),
        Err(other) => Err(other.into()),
        Ok(_) => bail!("warm-up succeeded on a device that runs nothing"),
    }
}

fn every_kernel(dtype: DType, device: &Device) -> Result<()> {
    let layer = LayerShape::like_llama3(4096);
    let sampler = SamplerConfig::new(VOCAB, 1);
    let busy = sampler.with_history(1024).with_bias_entries(16).with_top_n(5);
    let busy = busy.with_logprobs(LogprobSource::Unmodified);
    let (rope, cache) = (RopeConfig::new(64, 1), layer.cache(1, dtype).with_fp8(1.0, 1.0));
    let heads = HeadShape::new(layer.heads, rope.with_interleaved(true), cache);
    let attention = AttentionOptions::default().with_soft_cap(50.0);
    // Eight query heads to a key head, as in Llama 3 70B, need the most registers.
    let crowded = HeadShape::new(8 * layer.kv_heads, rope, layer.cache(1, dtype));
    let mut workload = Workload::new(dtype, 512, 8192)
        .with_sampler(sampler)
        .with_sampler(sampler.with_truncation(false))
        .with_mask(VOCAB)
        .with_softmax(VOCAB, false)
        .with_norm(layer.head_size, true)
        .with_activation(Activation::GeluAndMul, 256)
        .with_activation(Activation::GeluTanhAndMul, 256)
        .with_activation(Activation::GeluQuick, 256)
        .with_heads(heads.with_norms(true).with_attention(attention))
        .with_heads(heads.with_packed(false))
        .with_heads(crowded.with_attention(AttentionOptions::default()).with_prefills(true))
        .with_mla(128, [128, 64])
        .with_linear([layer.hidden; 2])
        .with_layer_norm(layer.hidden, true)
        .with_sampler(busy.with_history(0).with_bias_entries(0))
        .with_sampler(busy);
    // On the matrix units so does the widest head. There the dtype changes only the ends of a kernel.
    if dtype == DType::BF16 {
        let wide = KvCacheConfig::new([1, 16], [1, 256], dtype).with_fp8(1.0, 1.0);
        for heads in
            [HeadShape::new(8 * layer.kv_heads, rope, cache), HeadShape::new(4, rope, wide)]
        {
            workload = workload.with_heads(heads.with_attention(attention).with_prefills(true));
        }
    }
    let folder = tempfile::tempdir()?;
    let options = WarmUpOptions::default().with_cache(folder.path().join("tuning.json"));
    runs_nothing(warm_up(&layer.describe(workload, true), &options, device, |_| {}))?;

    // What warm-up would multiply by every plan, or does not know of.
    let logits = Tensor::<2>::empty([1, VOCAB], (device, dtype));
    load_and_train(logits.clone())?;
    if dtype == DType::BF16 {
        like_deepseek(&options, device)?;
    }
    let gate_up = Tensor::empty([2 * layer.inner, layer.hidden], (device, dtype));
    for rows in [1, 4096] {
        let input = Tensor::<2>::empty([rows, layer.hidden], (device, dtype));
        gated_linear(input, gate_up.clone(), Activation::SiluAndMul, Default::default())
            .narrow(0, 0, 1)
            .try_into_vec_as::<f32>()?;
    }
    let mut cache = KvCache::new(layer.cache(1, dtype), device)?;
    let pages = Pages::new(Tensor::empty([1, 256], (device, DType::I32)), upload(&[0], device));
    let qkv = Tensor::<2>::empty([1, layer.projections()[0][0]], (device, dtype));
    cache.attend_packed_fp8(qkv, &pages, Default::default()).to_codes()?;
    let grammar = Tensor::empty([1, VOCAB / 32], (device, DType::I32));
    let batch = Batch::from(logits).with_slots(upload(&[0], device)).with_grammar(grammar);
    let mut sampler = Sampler::new(busy.with_logprobs(LogprobSource::Final), device)?;
    sampler.set_request(0, &Request::default())?;
    sampler.probabilities(batch.clone()).values.try_into_vec_as::<f32>()?;
    sampler.sample(batch).tokens.try_into_vec_as::<i32>()?;
    speculate(&mut sampler, dtype, device)
}

/// A large batch has other cubes than a small one.
fn speculate(sampler: &mut Sampler, dtype: DType, device: &Device) -> Result<()> {
    for rows in [1, 64] {
        let slots = upload(&vec![-1; rows], device);
        let batch = Batch::from(Tensor::<3>::empty([rows, 5, VOCAB], (device, dtype)))
            .with_slots(slots.clone());
        let drafts = sampler.look_up(slots, 4);
        let probabilities = Tensor::empty([rows, 4, VOCAB], (device, DType::F32));
        for drafts in [drafts.clone(), drafts.with_probabilities(probabilities)] {
            sampler.verify(batch.clone(), drafts).tokens.try_into_vec_as::<i32>()?;
        }
    }
    Ok(())
}

/// Experts and latent attention, whose kernels the dtype changes only at their ends.
fn like_deepseek(options: &WarmUpOptions, device: &Device) -> Result<()> {
    let empty = |shape: [usize; 3]| Tensor::<3>::empty(shape, (device, DType::BF16));
    let ints = |len: usize| Tensor::empty([len], (device, DType::I32));
    let routing = RoutingConfig::new(8).with_sigmoid(true).with_groups([8, 4]);
    let float = nn::Experts::new(empty([256, 256, 128]), empty([256, 128, 128]), routing)?;
    let (fp8, rope) =
        (float.clone().quantize()?, RopeConfig::new(64, 1).with_interleaved(true).init(device)?);
    let config = KvCacheConfig::latent([2, 16], [512, 64], DType::BF16);
    let mut caches =
        [KvCache::new(config, device)?, KvCache::new(config.with_fp8(1.0, 1.0), device)?];
    let step = |rows: usize| {
        for cache in &mut caches {
            let parts = [[rows, 16, 64], [rows, 1, 64], [rows, 1, 512]].map(empty);
            rope.forward_latent_cached(parts, ints(rows), cache, ints(rows));
            let pages = Pages::new(ints(rows * 64).reshape([rows, 64]), ints(rows));
            cache.attend(
                empty([rows, 16, 576]),
                &pages,
                AttentionOptions::default().with_scale(0.1),
            );
        }
        let parts = [192, 192, 128].map(|size| empty([rows, 16, size]));
        let heads = ragged_attention(parts, ints(2), Default::default()).output;
        let tokens =
            batched_linear(heads, empty([16, 128, 128]), Default::default()).narrow(1, 0, 1);
        fp8.forward(float.forward(tokens, empty([rows, 1, 256])), empty([rows, 1, 256]))
    };
    runs_nothing(warm_up_with(step, 4096, options, device, |_| {}))
}

/// The kernels that only a load or a backward pass launches.
fn load_and_train(row: Tensor<2>) -> Result<()> {
    nn::Fp8Linear::from_weight(row.clone(), None)?;
    let primitive = || row.clone().into_dispatch();
    let vector =
        |len: usize| Tensor::<1>::empty([len], (&row.device(), DType::F32)).into_dispatch();
    let half = row.clone().narrow(1, 0, VOCAB / 2).into_dispatch();
    for gradient in [
        Dispatch::rms_norm_backward(
            primitive(),
            vector(VOCAB),
            primitive(),
            NormOptions::new(1e-6),
        )
        .0,
        Dispatch::activate_backward(primitive(), half, Activation::GeluTanhAndMul),
        Dispatch::temperature_softmax_backward(primitive(), primitive(), vector(1)),
    ] {
        Tensor::<2>::from_dispatch(gradient).try_into_vec_as::<f32>()?;
    }
    Ok(())
}
