//! Warm-up for Llama 3 8B in FP8: a first start of this program with empty caches, and a restart.

use crate::{
    inputs::{DTYPE, random},
    recorder::{Case, Recorder},
};
use anyhow::{Result, ensure};
use burn::tensor::{Device, Tensor, TensorData};
use burn_fused_ops::{nn::*, *};
use fused_ops_workspace::{device::Chosen, layer_shape::LayerShape};
use serde::{Deserialize, Serialize};
use std::{
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

const VOCAB: usize = 128_256;
const MAX_BATCH: usize = 256;
const MAX_TOKENS: usize = 8192;
const LAYERS: usize = 32;
/// Of the requests.
const BATCH: usize = 24;

/// In microseconds.
#[derive(Serialize, Deserialize)]
struct Start {
    tuned: usize,
    sampling: f64,
    whole: f64,
    first_request: f64,
    hundredth_request: f64,
}

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let names = ["warm_up cold", "warm_up restart"];
    if !names.iter().any(|name| recorder.wants_in(name, DTYPE)) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    for name in names {
        // NVIDIA's driver keeps the code that it assembles, and must start without any too.
        let output = Command::new(std::env::current_exe()?)
            .arg("--start-in")
            .arg(folder.path())
            .env("CUDA_CACHE_PATH", folder.path().join("driver"))
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(output.status.success(), "{name} failed");
        let start: Start = serde_json::from_slice(&output.stdout)?;
        ensure!((start.tuned > 0) == (name == names[0]), "{name} tuned {}", start.tuned);
        let mut case = Case::new(name.to_owned(), start.whole, 0);
        case.beside("sampling", start.sampling);
        case.beside("first_request", start.first_request);
        case.beside("hundredth_request", start.hundredth_request);
        recorder.record(&case)?;
    }
    Ok(())
}

pub fn start(folder: &Path) -> Result<()> {
    enable_kernel_cache(Some(folder))?;
    let (device, shape) = (&Chosen::from_env()?.device, LayerShape::like_llama3(4096));
    let config = SamplerConfig::new(VOCAB, MAX_BATCH).with_history(1024);
    let mut request = request(shape, config, device)?;
    device.sync()?;

    let options = WarmUpOptions::default().with_cache(folder.join("tuning.json"));
    let empty = Workload::new(DTYPE, MAX_BATCH, MAX_TOKENS);
    let sampling = empty.clone().with_sampler(config).with_mask(VOCAB).with_softmax(VOCAB, false);
    let (begun, mut tuned) = (Instant::now(), 0);
    // In two calls, since one would compile the sampling ops beside the others.
    let mut warm = |workload: &Workload| -> Result<f64> {
        tuned += warm_up(workload, &options, device, |_| {})?.count(PlanSource::Tuned);
        Ok(micros(begun))
    };
    let (sampling, whole) = (warm(&sampling)?, warm(&shape.describe(empty, true))?);
    let times = (0..100).map(|_| {
        let begun = Instant::now();
        request().map(|()| micros(begun))
    });
    let times: Vec<f64> = times.collect::<Result<_>>()?;
    let start =
        Start { tuned, sampling, whole, first_request: times[0], hundredth_request: times[99] };
    println!("{}", serde_json::to_string(&start)?);
    Ok(())
}

fn micros(begun: Instant) -> f64 {
    begun.elapsed().as_secs_f64() * 1e6
}

/// Our ops of one eager step, with one layer's weights used for every layer.
fn request(
    shape: LayerShape,
    config: SamplerConfig,
    device: &Device,
) -> Result<impl FnMut() -> Result<()> + use<>> {
    let [qkv, output, gate_up, down] = shape.projections().map(|dims @ [outputs, inputs]| {
        let scales = vec![1e-4; outputs * inputs / (128 * 128)];
        Fp8Linear::new(
            &[Fp8Weights::from_codes(dims, vec![0x38; outputs * inputs], scales)?],
            device,
        )
    });
    let (qkv, output, gate_up, down) = (qkv?, output?, gate_up?, down?);
    let rope = RopeConfig::new(shape.head_size, BATCH).init(device)?;
    let mut cache = KvCache::new(shape.cache(BATCH, DTYPE), device)?;
    let mut sampler = Sampler::new(config, device)?;
    let heads = PackedQkv::new(shape.heads, shape.kv_heads);
    let [hidden, embedded, logits] =
        [shape.hidden, shape.hidden, VOCAB].map(|width| random([BATCH, width], device));
    let weight = random([shape.hidden], device);
    let slots = TensorData::new((0..BATCH as i32).collect(), [BATCH]);
    let slots = Tensor::from_data(slots, (device, burn::tensor::DType::I32));
    Ok(move || {
        let (mut update, mut residual) = (hidden.clone(), embedded.clone());
        for _ in 0..LAYERS {
            let (normed, sum) = add_rms_norm_fp8(update, residual, weight.clone(), 1e-5);
            rope.forward_packed_cached(
                qkv.forward(normed),
                &heads,
                slots.clone(),
                &mut cache,
                slots.clone(),
            );
            let (normed, sum) =
                add_rms_norm_fp8(output.forward(hidden.clone()), sum, weight.clone(), 1e-5);
            (update, residual) = (down.forward(silu_and_mul_fp8(gate_up.forward(normed))), sum);
        }
        sampler.sample(logits.clone()).tokens.try_into_vec_as::<i32>()?;
        Ok(())
    })
}
