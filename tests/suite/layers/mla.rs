use super::*;
use burn::tensor::s;
use burn_fused_ops::{concat_mla_absorb_q, concat_mla_k};

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype("layers::mla::heads_are_joined", heads_are_joined);
    tests!(suite, Needs::Nothing; views_are_joined, zero_and_70001_tokens_work, wrong_shapes_panic);
}

fn check(nope: Tensor<3>, rope: Tensor<3>) {
    let ([tokens, heads, left], [_, rope_heads, right]) = (nope.dims(), rope.dims());
    let (lefts, rights) = (read(nope.clone()), read(rope.clone()));
    let joined =
        if rope_heads == 1 { concat_mla_k(nope, rope) } else { concat_mla_absorb_q(nope, rope) };
    assert_eq!(joined.dims(), [tokens, heads, left + right]);
    let want: Vec<Vec<f32>> = (0..lefts.len())
        .map(|row| [&lefts[row][..], &rights[row * rope_heads / heads]].concat())
        .collect();
    assert!(bits(&read(joined)) == bits(&want), "{left} and {right} columns");
}

fn heads_are_joined(device: &Device, dtype: DType) {
    for (left, right, rope_heads) in [(128, 64, 1), (512, 64, 5), (3, 10, 1), (6, 2, 5)] {
        check(
            noise([3, 5, left], dtype, 1, device),
            noise([3, rope_heads, right], dtype, 2, device),
        );
    }
}

fn views_are_joined(device: &Device) {
    let projected = noise([3, 5, 256], DType::F32, 1, device);
    check(
        projected.clone().slice(s![.., .., ..128]),
        projected.clone().slice(s![.., 2..3, 128..192]),
    );
    check(
        noise([5, 3, 32], DType::F32, 2, device).swap_dims(0, 1),
        projected.slice(s![.., .., 7..15]),
    );
}

fn zero_and_70001_tokens_work(device: &Device) {
    let empty = |shape| Tensor::<3>::empty(shape, (device, DType::F32));
    assert_eq!(concat_mla_k(empty([0, 2, 4]), empty([0, 1, 3])).dims(), [0, 2, 7]);
    check(
        noise([70_001, 2, 4], DType::F32, 1, device),
        noise([70_001, 1, 4], DType::F32, 2, device),
    );
}

fn wrong_shapes_panic(device: &Device) {
    let heads = |count| noise([2, count, 4], DType::F32, 1, device);
    assert_panics("concat_mla_k: wanted a second part of [2, 1, 4], found [2, 3, 4]", || {
        concat_mla_k(heads(3), heads(3))
    });
    assert_panics("concat_mla_absorb_q: wanted a second part of [2, 3, 4]", || {
        concat_mla_absorb_q(heads(3), heads(1))
    });
}
