//! An activation out of Burn's own ops, in f32.

use super::Activation;
use burn::{
    backend::{Backend, TensorMetadata, tensor::FloatTensor},
    tensor::{FloatDType, Slice},
};
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

#[cfg(feature = "flex")]
impl super::FusedActivationOps for burn::backend::Flex {}

const TANH_SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const TANH_CUBIC: f32 = 0.044715;
/// Beyond this, every activation's slope is 0 or 1 in f32.
const FLAT_FROM: f32 = 128.0;

pub fn activate<B: Backend>(input: FloatTensor<B>, activation: Activation) -> FloatTensor<B> {
    let (dtype, (x, ups)) = (input.dtype(), halves::<B>(input, activation));
    let activated = B::float_mul(x.clone(), share::<B>(x, activation));
    B::float_cast(ups.into_iter().fold(activated, B::float_mul), dtype.into())
}

pub fn backward<B: Backend>(
    input: FloatTensor<B>,
    gradient: FloatTensor<B>,
    activation: Activation,
) -> FloatTensor<B> {
    let (dtype, last) = (input.dtype(), input.rank() - 1);
    let ((gates, ups), gradient) =
        (halves::<B>(input, activation), B::float_cast(gradient, FloatDType::F32));
    let x = B::float_clamp(gates.clone(), (-FLAT_FROM).into(), FLAT_FROM.into());
    let (own, squares) = (share::<B>(x.clone(), activation), B::float_mul(x.clone(), x.clone()));
    // A sigmoid's derivative is its value times that of its mirror image.
    let bell = || B::float_mul(own.clone(), share::<B>(B::float_neg(x.clone()), activation));
    let share_slope = match activation {
        Activation::SiluAndMul => bell(),
        Activation::GeluAndMul => {
            affine::<B>(B::float_exp(affine::<B>(squares, -0.5, 0.0)), TANH_SLOPE / 4.0, 0.0)
        }
        Activation::GeluTanhAndMul => {
            B::float_mul(bell(), affine::<B>(squares, 3.0 * TANH_CUBIC * TANH_SLOPE, TANH_SLOPE))
        }
        Activation::GeluQuick => affine::<B>(bell(), 1.702, 0.0),
    };
    let slope = B::float_add(own.clone(), B::float_mul(x, share_slope));
    let of_gates = B::float_mul(slope, gradient.clone());
    let whole = match ups {
        Some(ups) => {
            let of_ups = B::float_mul(B::float_mul(gates, own), gradient);
            B::float_cat(vec![B::float_mul(of_gates, ups), of_ups], last)
        }
        None => of_gates,
    };
    B::float_cast(whole, dtype.into())
}

/// What is activated, and what multiplies that if it is gated.
fn halves<B: Backend>(
    input: FloatTensor<B>,
    activation: Activation,
) -> (FloatTensor<B>, Option<FloatTensor<B>>) {
    let shape = activation.output_shape(&input.shape());
    let input = B::float_cast(input, FloatDType::F32);
    let half = |index: usize| {
        let mut ranges: Vec<Slice> = shape.iter().map(|&len| Slice::from(0..len)).collect();
        let width = shape[ranges.len() - 1];
        ranges[shape.num_dims() - 1] = Slice::from(index * width..(index + 1) * width);
        B::float_slice(input.clone(), &ranges)
    };
    (half(0), activation.is_gated().then(|| half(1)))
}

/// Each activation is `x` times this.
fn share<B: Backend>(x: FloatTensor<B>, activation: Activation) -> FloatTensor<B> {
    match activation {
        Activation::SiluAndMul => B::sigmoid(x),
        Activation::GeluAndMul => {
            affine::<B>(B::float_erf(affine::<B>(x, FRAC_1_SQRT_2, 0.0)), 0.5, 0.5)
        }
        Activation::GeluTanhAndMul => {
            let cubic =
                B::float_mul(x.clone(), affine::<B>(B::float_mul(x.clone(), x), TANH_CUBIC, 1.0));
            B::sigmoid(affine::<B>(cubic, TANH_SLOPE, 0.0))
        }
        Activation::GeluQuick => B::sigmoid(affine::<B>(x, 1.702, 0.0)),
    }
}

fn affine<B: Backend>(x: FloatTensor<B>, slope: f32, base: f32) -> FloatTensor<B> {
    B::float_add_scalar(B::float_mul_scalar(x, slope.into()), base.into())
}
