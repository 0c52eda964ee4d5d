//! Gradients, against central differences of the reference.

use super::*;
use burn_fused_ops::{
    KvCache, KvCacheConfig, NormOptions, PackedQkv, Temperature, add_rms_norm, concat_mla_k,
    nn::RopeConfig, rms_norm, softmax,
};
use fused_ops_reference as reference;

const WIDTH: usize = 6;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing; norms_have_right_gradients, activations_have_right_gradients, a_join_has_right_gradients, softmax_has_right_gradients, rope_has_right_gradients, ops_on_state_refuse_a_tracked_tensor);
}

/// Tracks each input in turn, under a loss that weighs every output differently.
pub fn check<const N: usize>(
    device: &Device,
    op: impl Fn([Tensor<1>; N]) -> Tensor<1>,
    reference: impl Fn(&[Vec<f32>; N]) -> Vec<Expected>,
) {
    // The inputs are on a grid, so that these steps are exact in f32.
    const STEP: f32 = 1.0 / 1024.0;
    let device = &device.clone().autodiff();
    let inputs: [Vec<f32>; N] = std::array::from_fn(|seed| {
        rounded(fused_ops_reference::inputs::noise(WIDTH, 1.0, seed as u64), DType::BF16)
    });
    let loss = |inputs: &[Vec<f32>; N]| {
        reference(inputs)
            .iter()
            .zip(1..)
            .map(|(output, weight)| output.value * f64::from(weight))
            .sum::<f64>()
    };
    for tracked in 0..N {
        let mut tensors = inputs.clone().map(|values| shaped(values, [WIDTH], DType::F32, device));
        tensors[tracked] = tensors[tracked].clone().require_grad();
        let output = op(tensors.clone());
        assert_rows(output.clone().detach(), [reference(&inputs)], "a tracked forward pass");
        let [len] = output.dims();
        let gradients = (output
            * shaped((1..=len).map(|weight| weight as f32).collect(), [len], DType::F32, device))
        .sum()
        .backward();
        for (column, got) in
            read(tensors[tracked].grad(&gradients).unwrap()).concat().into_iter().enumerate()
        {
            let [below, above] = [-STEP, STEP].map(|step| {
                let mut moved = inputs.clone();
                moved[tracked][column] += step;
                loss(&moved)
            });
            let want = (above - below) / f64::from(2.0 * STEP);
            // The difference itself is off by about the square of its step, times the loss's weights.
            assert!(
                (f64::from(got) - want).abs() < 5e-5,
                "input {tracked}, column {column}: {got}, not {want}"
            );
        }
    }
}

fn norms_have_right_gradients(device: &Device) {
    for gemma in [false, true] {
        let options = NormOptions::new(1e-3).with_gemma(gemma);
        check(
            device,
            |[input, weight]| rms_norm(input, weight, options),
            |[input, weight]| reference::rms_norm(input, weight, 1e-3, gemma),
        );
        let both = |[input, residual, weight]: [Tensor<1>; 3]| {
            let fused = add_rms_norm(input, residual, weight, options);
            Tensor::cat(vec![fused.output, fused.residual], 0)
        };
        check(device, both, |[input, residual, weight]| {
            let sum: Vec<f32> =
                input.iter().zip(residual).map(|(input, residual)| input + residual).collect();
            reference::rms_norm(&sum, weight, 1e-3, gemma)
                .into_iter()
                .chain(sum.iter().copied().map(Expected::exactly))
                .collect()
        });
    }
}

fn activations_have_right_gradients(device: &Device) {
    for (activation, op) in activation::ops() {
        check(device, |[input]| op(input), |[input]| activation.of_row(input));
    }
}

fn softmax_has_right_gradients(device: &Device) {
    let op = |[logits]: [Tensor<1>; 1]| {
        softmax(logits.clone(), &Temperature::new(&[0.7], &logits.device()).unwrap())
    };
    check(device, op, |[logits]| {
        let expected = |value| Expected {
            value,
            slack: reference::bounds::probability(value, format_of(DType::F32)),
        };
        reference::softmax(logits, 0.7).unwrap().into_iter().map(expected).collect()
    });
}

fn rope_has_right_gradients(device: &Device) {
    let exactly = |head: &[f32]| head.iter().copied().map(Expected::exactly).collect::<Vec<_>>();
    for interleaved in [false, true] {
        let rope = RopeConfig::new(4, 3)
            .with_theta(3.0)
            .with_interleaved(interleaved)
            .init(device)
            .unwrap();
        let (angles, position) = (read(rope.table()).remove(2), || i32s(&[2], device));
        let rotated = |head: &[Expected]| reference::rotate(head, Some(&angles), interleaved);
        let apart = |heads: [Tensor<1>; 2]| {
            let [queries, keys] = heads.map(|head| head.reshape([1, WIDTH]));
            Tensor::cat(<[_; 2]>::from(rope.forward(queries, keys, position())).into(), 0)
                .reshape([2 * WIDTH])
        };
        check(device, apart, |heads| {
            heads.iter().flat_map(|head| rotated(&exactly(head))).collect()
        });

        let packed = |heads: [Tensor<1>; 3], layout: PackedQkv| {
            rope.forward_packed(Tensor::cat(heads.into(), 0), &layout, position())
        };
        check(
            device,
            |heads| packed(heads, PackedQkv::new(1, 1)),
            |[query, key, value]| {
                [rotated(&exactly(query)), rotated(&exactly(key)), exactly(value)].concat()
            },
        );
        let normed = |[query, key, value, first, second]: [Tensor<1>; 5]| {
            packed([query, key, value], PackedQkv::new(1, 1).with_norms(first, second, 1e-3))
        };
        check(device, normed, |[query, key, value, first, second]| {
            let head = |head: &[f32], weight: &[f32]| {
                rotated(&reference::rms_norm(head, weight, 1e-3, false))
            };
            [head(query, first), head(key, second), exactly(value)].concat()
        });
    }
}

fn a_join_has_right_gradients(device: &Device) {
    let joined = |[nope, rope]: [Tensor<1>; 2]| {
        concat_mla_k(nope.reshape([2, 3]), rope.reshape([1, 6])).reshape([18])
    };
    check(device, joined, |[nope, rope]| {
        [&nope[..3], rope, &nope[3..], rope].concat().into_iter().map(Expected::exactly).collect()
    });
}

fn ops_on_state_refuse_a_tracked_tensor(device: &Device) {
    let device = &device.clone().autodiff();
    let (tracked, slots) =
        (noise([1, 1, 2], DType::F32, 1, device).require_grad(), i32s(&[0], device));
    let rope = RopeConfig::new(2, 1).init(device).unwrap();
    let mut cache = KvCache::new(KvCacheConfig::new([1, 1], [1, 2], DType::F32), device).unwrap();
    assert_panics("rope: has no gradient", || {
        rope.forward_cached(
            [(); 3].map(|()| tracked.clone()),
            slots.clone(),
            &mut cache,
            slots.clone(),
        )
    });
    assert_panics("KvCache: has no gradient", || {
        cache.write(tracked.clone(), tracked.clone(), slots.clone())
    });
    cache.write(
        tracked.clone().without_autodiff(),
        tracked.clone().without_autodiff(),
        slots.clone(),
    );
    assert_eq!(read(cache.gather(slots).0), read(tracked));
}
