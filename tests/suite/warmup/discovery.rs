//! Warm-up on a model's own step.

use super::{cache, launched};
use crate::{
    decoder::{tokens, toy::*},
    support::*,
};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_fused_ops::{nn::*, *};
use std::sync::Mutex;
use tempfile::TempDir;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; a_step_leaves_its_state_as_it_was, a_row_count_out_of_range_is_refused);
    tests!(suite, Needs::Kernels;
        each_launch_of_a_layer_is_tuned_and_compiled,
        a_new_kernel_version_retunes_its_op_alone,
        a_step_that_panics_is_an_error,
        a_step_may_not_warm_up_or_decode,
        other_threads_run_in_earnest_meanwhile,
        a_decoder_warms_itself_and_keeps_earlier_plans,
    );
}

fn warm<T: Into<StepOutput>>(
    step: impl FnMut(usize) -> T,
    max_rows: usize,
    folder: &TempDir,
    device: &Device,
) -> Result<WarmUpReport, Error> {
    let options = WarmUpOptions::default().with_cache(folder.path().join("tuning.json"));
    warm_up_with(step, max_rows, &options, device, |_| {})
}

fn ones<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::ones(shape, (device, DType::F32))
}

fn sources(report: &WarmUpReport) -> Vec<(&str, PlanSource)> {
    report.entries.iter().map(|entry| (entry.op.as_str(), entry.source)).collect()
}

fn a_step_leaves_its_state_as_it_was(device: &Device) {
    let folder = TempDir::new().unwrap();
    let ids = |rows: usize| upload(&[0, 1][..rows], device);
    let config = KvCacheConfig::new([1, 2], [1, 8], DType::F32);
    let (mut cache, rope) =
        (KvCache::new(config, device).unwrap(), RopeConfig::new(8, 2).init(device).unwrap());
    cache.write(ones([2, 1, 8], device) * 5, ones([2, 1, 8], device) * 6, ids(2));
    let mut buffers = [(); 2].map(|()| Fp8Buffer::zeros([2, 8], device).unwrap());
    let mut samplers = [false, true].map(|on_host| {
        let config = SamplerConfig::new(24, 2).with_history(4).with_on_host(on_host);
        let mut sampler = Sampler::new(config, device).unwrap();
        sampler.set_request(0, &Request::greedy().with_presence_penalty(9.0)).unwrap();
        sampler.sample(ones([1, 24], device));
        sampler
    });

    let step = |rows: usize| {
        let heads = || ones([rows, 1, 8], device);
        cache.write(heads(), heads(), ids(rows));
        let downcast = Downcast::new(1.0, 1.0).unwrap();
        downcast_fp8([heads(), heads()], buffers.each_mut(), ids(rows), downcast);
        let (qkv, split) = (ones([rows, 24], device), PackedQkv::new(1, 1));
        let logits = rope.forward_packed_cached(qkv, &split, ids(rows), &mut cache, ids(rows));
        let drawn = samplers.each_mut().map(|sampler| sampler.sample(logits.clone()).tokens);
        Tensor::cat(drawn.into(), 0)
    };
    warm(step, 2, &folder, device).unwrap();

    let (keys, values) = cache.gather(ids(2));
    assert!(read(keys) == [[5.0; 8]; 2] && read(values) == [[6.0; 8]; 2]);
    assert!(buffers.iter_mut().all(|buffer| buffer.to_bytes().unwrap() == [0; 16]));
    for sampler in &mut samplers {
        assert_eq!(read_ints(sampler.sample(ones([1, 24], device)).tokens), [1]);
        assert_eq!(sampler.history(0).unwrap().output, [0, 1]);
    }
}

fn a_row_count_out_of_range_is_refused(device: &Device) {
    for rows in [0, usize::MAX] {
        let step = |_| -> Tensor<1> { panic!("it began") };
        assert_error(warm(step, rows, &TempDir::new().unwrap(), device), "invalid max_rows");
    }
}

/// The first projection ends within a stored scale, so the layer takes two launches.
fn each_launch_of_a_layer_is_tuned_and_compiled(device: &Device) {
    let weights =
        |outputs: usize| Fp8Weights::quantize(&TensorData::ones::<f32, _>([outputs, 136])).unwrap();
    let layer = Fp8Linear::new(&[weights(40), weights(64)], device).unwrap();
    let (folder, weight) = (TempDir::new().unwrap(), ones([104], device));
    let step = |rows: usize| {
        let input = Tensor::<2>::empty([rows, 136], (device, DType::F32));
        rms_norm(layer.forward(input), weight.clone(), 1e-6)
    };
    let mut report = WarmUpReport::default();
    let warmed = launched(device, || report = warm(step, 5, &folder, device).unwrap());
    let ops = ["fp8_gemm 40x136 f32", "fp8_gemm 64x136 f32", "rms_norm 104 f32"];
    assert_eq!(sources(&report), ops.map(|op| (op, PlanSource::Tuned)));
    for entry in &report.entries {
        assert!(entry.plans.iter().map(|(rows, _)| *rows).eq([1, 2, 4, 8]), "{entry:?}");
    }
    for rows in 1..=5 {
        let used = launched(device, || drop(read(step(rows))));
        assert!(
            used.len() >= 3 && used.iter().all(|kernel| warmed.contains(kernel)),
            "{rows} rows"
        );
    }
}

fn a_new_kernel_version_retunes_its_op_alone(device: &Device) {
    let (folder, temperature) =
        (TempDir::new().unwrap(), Temperature::new(&[1.0], device).unwrap());
    let step =
        |rows| softmax(rms_norm(ones([rows, 88], device), ones([88], device), 1e-6), &temperature);
    warm(step, 1, &folder, device).unwrap();
    cache::edit(&folder.path().join("tuning.json"), |json| {
        assert_eq!(json["entries"][1]["op"], "softmax");
        json["entries"][1]["kernels"] = 0.into();
    });
    let want = [("rms_norm 88 f32", PlanSource::Reused), ("softmax 88 f32", PlanSource::Tuned)];
    assert_eq!(sources(&warm(step, 1, &folder, device).unwrap()), want);
}

fn a_step_that_panics_is_an_error(device: &Device) {
    let mut cache = KvCache::new(KvCacheConfig::new([1, 1], [1, 8], DType::F32), device).unwrap();
    let write = |cache: &mut KvCache| {
        cache.write(ones([1, 1, 8], device), ones([1, 1, 8], device), i32s(&[0], device))
    };
    let step = |rows: usize| {
        write(&mut cache);
        rms_norm(ones([rows, 8], device), ones([9], device), 1e-6)
    };
    let outcome = warm(step, 4, &TempDir::new().unwrap(), device);
    assert!(matches!(outcome, Err(Error::Model(_))), "{outcome:?}");
    assert_error(outcome, "a weight of width 8");
    assert_eq!(read(cache.gather(i32s(&[0], device)).0), [[0.0; 8]]);
    write(&mut cache);
    assert_eq!(read(cache.gather(i32s(&[0], device)).0), [[1.0; 8]]);
}

fn a_step_may_not_warm_up_or_decode(device: &Device) {
    let (folder, mut decoder) = (TempDir::new().unwrap(), Falling::new(32, device).decoder());
    decoder.start(0, &counting(0)).unwrap();
    let step = |_| {
        assert_error(warm(|_| ones([1], device), 1, &folder, device), "during a warm-up");
        assert_error(decoder.step(), "during a warm-up");
        assert_error(Falling::new(32, device).try_decoder(config()), "during a warm-up");
        ones([1], device)
    };
    warm(step, 1, &folder, device).unwrap();
    assert_eq!(tokens(&mut decoder, 0, 2), [0, 1]);
}

fn other_threads_run_in_earnest_meanwhile(device: &Device) {
    let mut sampler = Sampler::new(SamplerConfig::new(24, 1).with_history(4), device).unwrap();
    sampler.set_request(0, &Request::greedy().with_presence_penalty(9.0)).unwrap();
    let (sampler, mut drawn) = (Mutex::new(sampler), Vec::new());
    let draw = || read_ints(sampler.lock().unwrap().sample(ones([1, 24], device)).tokens);
    let step = |_| {
        drawn.extend(std::thread::scope(|scope| scope.spawn(draw).join().unwrap()));
        ones([1], device)
    };
    let report = warm(step, 1, &TempDir::new().unwrap(), device).unwrap();
    assert!(report.entries.is_empty(), "{report:?}");
    assert!(drawn.len() >= 2 && drawn.iter().copied().eq(0..drawn.len() as i32), "{drawn:?}");
}

fn a_decoder_warms_itself_and_keeps_earlier_plans(device: &Device) {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("decoder.json");
    // No other test has these two widths.
    let norm = |rows: usize, width: usize, device: &Device| {
        rms_norm(ones([rows, width], device), ones([width], device), 0.0)
    };
    warm(|rows| norm(rows, 41, device), ROWS, &folder, device).unwrap();

    let mut model = Falling::new(32, device);
    model.hook = Box::new(move |logits| {
        let [earlier, new] = [41, 42]
            .map(|width| norm(logits.dims()[0], width, &logits.device()).narrow(1, 0, VOCAB));
        logits + earlier + new
    });
    let (caches, options) =
        (caches(device).unwrap(), WarmUpOptions::default().with_cache(file.clone()));
    let mut steps = 0;
    let mut decoder =
        Decoder::with_warm_up(model, caches, config(), &options, device, |_| steps += 1).unwrap();
    let found = sources(decoder.warm_up_report());
    let norms = [("rms_norm 41 f32", PlanSource::Reused), ("rms_norm 42 f32", PlanSource::Tuned)];
    assert_eq!(
        (found[0].0, &found[1..3], found[3].0),
        ("attention 1x1x40 f32", &norms[..], "selection 40 f32")
    );
    assert!(steps > found.len() && file.exists());
    decoder.start(0, &counting(0)).unwrap();
    assert_eq!(tokens(&mut decoder, 0, 3), [0, 1, 2]);
}
