//! What every op promises: any layout, value semantics, and clear refusals.

use crate::{mask, sampler::sampler_with, support::*};
use burn::tensor::{DType, Device, Int, Tensor, s};
use burn_fused_ops::{Batch, Request, Sampler, SamplerConfig, Temperature, softmax, top_k_top_p};

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        a_view_gives_what_its_packed_copy_gives,
        a_slice_leaves_its_padding_alone,
        a_shared_input_keeps_its_values,
        zero_rows_give_empty_results,
        more_than_65535_rows_work,
        wrong_tensors_panic_with_the_cause,
        an_owned_input_is_written_in_place,
        a_tracked_tensor_is_refused,
    );
    tests!(suite, Needs::ServerGpu; offsets_past_32_bits_work);
}

fn fused_softmax<const D: usize>(logits: Tensor<D>) -> Tensor<D> {
    let temperature = Temperature::new(&[0.7], &logits.device()).unwrap();
    softmax(logits, &temperature)
}

fn top_two<const D: usize>(logits: Tensor<D>) -> Tensor<D> {
    let options = mask::options(&[(2, 1.0)], &logits.device());
    top_k_top_p(logits, &options)
}

fn seeded_tokens<const D: usize>(logits: Tensor<D>) -> Vec<i32> {
    let batch = Batch::from(logits);
    let [rows, vocab] = batch.logits.dims();
    let requests: Vec<_> =
        (0..rows as u64).map(|seed| Request::default().with_seed(seed)).collect();
    read_ints(
        sampler_with(SamplerConfig::new(vocab, rows), &requests, &batch.logits.device())
            .sample(batch)
            .tokens,
    )
}

fn a_view_gives_what_its_packed_copy_gives(device: &Device) {
    let base = || f32s(&assorted_rows(24, 256, DType::F32, 1), device).reshape([4, 6, 256]);
    let views: [&dyn Fn() -> Tensor<3>; 7] = [
        &|| base().slice(s![.., .., ..37]),
        &|| base().slice(s![.., .., 3..]),
        &|| base().slice(s![.., .., 128..]),
        &|| base().slice(s![.., 5.., ..]),
        &|| base().swap_dims(0, 1),
        &|| base().slice(s![.., .., ..9]).swap_dims(1, 2),
        &|| base().slice(s![..1, 1..2, ..]).expand([2, 3, 256]),
    ];
    for (index, view) in views.into_iter().enumerate() {
        let rows = read(view());
        assert_eq!(
            bits(&read(top_two(view()))),
            bits(&read(top_two(f32s(&rows, device)))),
            "view {index}"
        );
        assert_eq!(seeded_tokens(view()), seeded_tokens(f32s(&rows, device)), "view {index}");
        assert_eq!(fused_softmax(view()).dims(), view().dims());
        for (got, row) in read(fused_softmax(view())).iter().zip(&rows) {
            match fused_ops_reference::softmax(row, 0.7) {
                Some(want) => {
                    assert_probabilities(got, &want, DType::F32, &format!("view {index}"))
                }
                None => assert!(got.iter().all(|value| value.is_nan())),
            }
        }
    }
}

fn a_slice_leaves_its_padding_alone(device: &Device) {
    let row = |row: usize| {
        (0..40).map(|id| if id < 37 { ((id + 11 * row) % 37) as f32 } else { 1000.0 }).collect()
    };
    let rows: Vec<Vec<f32>> = (0..3).map(row).collect();
    let buffer = f32s(&rows, device);
    let masked = read(top_two(buffer.clone().slice(s![.., ..37])));
    assert_eq!(
        masked.iter().map(|row| kept(row)).collect::<Vec<_>>(),
        [[35, 36], [24, 25], [13, 14]]
    );
    assert_eq!(read(buffer), rows);
}

fn a_shared_input_keeps_its_values(device: &Device) {
    let rows = assorted_rows(3, 100, DType::F32, 2);
    let logits = f32s(&rows, device);
    assert_ne!(read(fused_softmax(logits.clone())), rows);
    assert_ne!(read(top_two(logits.clone())), rows);
    seeded_tokens(logits.clone());
    assert_eq!(read(logits), rows);
}

/// Only a kernel, or Flex's own loop, writes in place. So this also shows that they run when
/// autodiff is on.
fn an_owned_input_is_written_in_place(device: &Device) {
    for device in [device.clone(), device.clone().autodiff()] {
        for op in [fused_softmax, top_two] {
            let logits = f32s(&assorted_rows(3, 1001, DType::F32, 3), &device);
            let before = storage(&logits);
            assert_ne!(storage(&op(logits.clone())), before);
            let output = op(logits);
            assert_eq!((storage(&output), output.is_autodiff()), (before, device.is_autodiff()));
        }
        assert_eq!(seeded_tokens(f32s(&[[0.0, 99.0]], &device)), [1]);
    }
}

fn a_tracked_tensor_is_refused(device: &Device) {
    let tracked = || f32s(&[[1.0, 2.0, 3.0]], &device.clone().autodiff()).require_grad() * 2.0;
    assert_panics("top_k_top_p: has no gradient", || top_two(tracked()));
    assert_panics("Sampler: has no gradient", || seeded_tokens(tracked()));
    assert_eq!(read(top_two(tracked().without_autodiff())), [[-INF, 4.0, 6.0]]);
}

fn zero_rows_give_empty_results(device: &Device) {
    let empty = || Tensor::<2>::empty([0, 50], (device, DType::F32));
    assert_eq!((fused_softmax(empty()).dims(), top_two(empty()).dims()), ([0, 50], [0, 50]));
    let mut sampler = Sampler::new(SamplerConfig::new(50, 2), device).unwrap();
    assert_eq!(sampler.sample(empty()).tokens.dims(), [0]);
    assert_eq!(sampler.probabilities(empty()).values.dims(), [0, 50]);
    assert_eq!(sampler.history(0).unwrap().step, 0);
}

fn more_than_65535_rows_work(device: &Device) {
    let rows: Vec<Vec<f32>> =
        (0..70_001).map(|row| (0..8).map(|id| f32::from(id == row % 7)).collect()).collect();
    let logits = f32s(&rows, device);
    assert!(read(softmax(logits.clone(), &Temperature::new(&[0.0], device).unwrap())) == rows);
    let masked = read(top_k_top_p(logits.clone(), &mask::options(&[(1, 1.0)], device)));
    assert!(masked.iter().zip(0..).all(|(masked, row)| kept(masked) == [row % 7]));

    // The default request draws, so make the best token certain.
    let tokens =
        Sampler::new(SamplerConfig::new(8, 70_001), device).unwrap().sample(logits * 1000.0).tokens;
    assert!(read_ints(tokens).into_iter().zip(0..).all(|(token, row)| token == row % 7));
}

fn offsets_past_32_bits_work(device: &Device) {
    let (rows, vocab) = (16_385, 262_144);
    let mut last = vec![0.0; vocab];
    (last[7], last[vocab - 1]) = (64.0, 128.0);
    let zeros = Tensor::<2>::zeros([rows, vocab], (device, DType::BF16));
    let logits = zeros.slice_assign(s![rows - 1.., ..], tensor(&[last], DType::BF16, device));
    let row =
        |tensor: &Tensor<2>, row: usize| read(tensor.clone().slice(s![row..row + 1, ..])).remove(0);

    let tokens = Sampler::new(SamplerConfig::new(vocab, rows), device)
        .unwrap()
        .sample(logits.clone())
        .tokens;
    assert_eq!(read_ints(tokens)[rows - 1], vocab as i32 - 1);
    let masked = top_two(logits);
    assert_eq!(
        [kept(&row(&masked, 0)), kept(&row(&masked, rows - 1))],
        [[0, 1], [7, vocab as u32 - 1]]
    );
    let probabilities = fused_softmax(masked);
    assert_eq!((row(&probabilities, 0)[1], row(&probabilities, rows - 1)[vocab - 1]), (0.5, 1.0));
}

fn wrong_tensors_panic_with_the_cause(device: &Device) {
    let logits = || f32s(&[[0.0; 40]; 3], device);
    let two = Temperature::new(&[1.0, 1.0], device).unwrap();
    assert_panics("softmax: wanted one temperature, or one for each of 3 rows, found 2", || {
        softmax(logits(), &two)
    });
    assert_panics("top_k_top_p: wanted one top_k", || {
        top_k_top_p(logits(), &mask::options(&[(1, 1.0); 2], device))
    });
    if device.supports_dtype(DType::F64) {
        assert_panics("wanted logits in f32, f16 or bf16, found F64", || {
            fused_softmax(logits().cast(DType::F64))
        });
    }
    if *device != Device::flex() {
        let elsewhere = Temperature::new(&[1.0], &Device::flex()).unwrap();
        assert_panics("softmax: wanted the temperatures on", || softmax(logits(), &elsewhere));
    }

    let sample = |vocab, slots, batch: Batch| {
        Sampler::new(SamplerConfig::new(vocab, slots), device).unwrap().sample(batch)
    };
    assert_panics("Sampler: wanted logits of width 41, found 40", || {
        sample(41, 3, logits().into())
    });
    assert_panics("wanted at most 2 rows", || sample(40, 2, logits().into()));
    assert_panics("a slot for each of 3 rows", || {
        sample(40, 3, Batch::from(logits()).with_slots(i32s(&[0], device)))
    });
    let grammar = Tensor::<2, Int>::zeros([3, 1], (device, DType::I32));
    assert_panics("a grammar mask of [3, 2], found [3, 1]", || {
        sample(40, 3, Batch::from(logits()).with_grammar(grammar))
    });
}
