//! The backward kernels, against the reference's own gradients.

use super::draw::*;
use crate::{
    layers::{assert_rows, noise},
    support::*,
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Tensor},
};
use burn_fused_ops::*;
use fused_ops_reference as reference;
use rand::RngExt;

pub fn register(suite: &mut Suite) {
    tests!(suite, Needs::Nothing;
        norm_gradients_hold,
        norm_gradients_hold_over_many_and_extreme_rows,
        activation_gradients_hold,
        softmax_gradients_hold,
    );
}

/// One value that is not finite would spoil all the sums that it joins.
fn finite(draw: &mut Draw, shape: [usize; 3]) -> (Vec<Vec<f32>>, Tensor<3>) {
    let rows = read(noise(shape, draw.dtype, draw.rng.random(), draw.device));
    let view = draw.view(&rows, shape);
    (rows, view)
}

fn check_norm<const D: usize>(
    [input, gradient]: [Tensor<D>; 2],
    options: NormOptions,
    context: &str,
) {
    let weight = noise([input.dims()[D - 1]], DType::F32, 3, &input.device());
    let (rows, gains, gradients) =
        (read(input.clone()), read(weight.clone()).remove(0), read(gradient.clone()));
    let want =
        reference::rms_norm_gradients(&rows, &gains, &gradients, options.epsilon, options.gemma);
    let got = Dispatch::rms_norm_backward(
        input.into_dispatch(),
        weight.into_dispatch(),
        gradient.into_dispatch(),
        options,
    );
    assert_rows(Tensor::<D>::from_dispatch(got.0), want.0, context);
    assert_rows(Tensor::<1>::from_dispatch(got.1), [want.1], context);
}

fn norm_gradients_hold(device: &Device) {
    for_each_draw(device, |draw| {
        let shape = draw.shape(9000);
        let options = NormOptions::new(draw.rng.random()).with_gemma(draw.rng.random());
        check_norm([(); 2].map(|()| finite(draw, shape).1), options, &draw.context());
    });
}

fn norm_gradients_hold_over_many_and_extreme_rows(device: &Device) {
    let rows = |count: usize, seed: u64| noise([count, 24], DType::F32, seed, device);
    check_norm([rows(2500, 1), rows(2500, 2)], NormOptions::new(1e-6), "many rows");
    let sizes = f32s(&[[1e25], [1.0], [1e-25]], device);
    check_norm([rows(3, 1) * sizes, rows(3, 2)], NormOptions::new(0.0), "extreme rows");
}

fn activation_gradients_hold(device: &Device) {
    let activations = [
        (Activation::SiluAndMul, reference::Activation::Silu, 2),
        (Activation::GeluAndMul, reference::Activation::Gelu, 2),
        (Activation::GeluTanhAndMul, reference::Activation::GeluTanh, 2),
        (Activation::GeluQuick, reference::Activation::GeluQuick, 1),
    ];
    for_each_draw(device, |draw| {
        let shape @ [tokens, heads, width] = draw.shape(3000);
        for (activation, reference, halves) in activations {
            let (gradients, gradient) = finite(draw, shape);
            let mut rows = finite(draw, [tokens, heads, halves * width]).0;
            rows[0][0] = [-1024.0, -40.0, 40.0, 1024.0][draw.rng.random_range(0..4)];
            let input = draw.view(&rows, [tokens, heads, halves * width]);
            let got = Dispatch::activate_backward(
                input.into_dispatch(),
                gradient.into_dispatch(),
                activation,
            );
            let want = rows
                .iter()
                .zip(&gradients)
                .map(|(row, gradient)| reference.gradient(row, gradient));
            assert_rows(
                Tensor::<3>::from_dispatch(got),
                want,
                &format!("{activation:?}, {}", draw.context()),
            );
        }
    });
}

fn softmax_gradients_hold(device: &Device) {
    for_each_draw(device, |draw| {
        let shape @ [.., width] = draw.shape(9000);
        let ((mut logits, _), (mut gradients, _)) = (finite(draw, shape), finite(draw, shape));
        if width > 1 {
            (logits[0][0], gradients[0][0]) = (-INF, INF);
        }
        let temperatures = cycled(&[0.7, 2.0, 0.0], logits.len());
        let shares =
            softmax(draw.view(&logits, shape), &Temperature::new(&temperatures, device).unwrap());
        let rows = read(shares.clone()).into_iter().zip(&gradients).zip(&temperatures);
        let want = rows.map(|((shares, gradient), &heat)| {
            reference::softmax_gradient(&shares, gradient, heat)
        });
        let got = Dispatch::temperature_softmax_backward(
            shares.into_dispatch(),
            draw.view(&gradients, shape).into_dispatch(),
            f32s(&[&temperatures], device).reshape([temperatures.len()]).into_dispatch(),
        );
        assert_rows(Tensor::<3>::from_dispatch(got), want, &draw.context());
    });
}
