//! The layer ops on one row, in f32.

use crate::{Activation, NormOptions};
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

pub(crate) fn rms_norm(row: &mut [f32], weight: &[f32], options: NormOptions) {
    let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
    let factor = (squares / row.len() as f64 + f64::from(options.epsilon)).sqrt().recip() as f32;
    for (value, weight) in row.iter_mut().zip(weight) {
        *value = *value * factor * if options.gemma { 1.0 + weight } else { *weight };
    }
}

pub(crate) fn activate(x: f32, activation: Activation) -> f32 {
    let times_sigmoid = |z: f32| x / (1.0 + (-z).exp());
    match activation {
        Activation::SiluAndMul => times_sigmoid(x),
        Activation::GeluAndMul => 0.5 * x * libm::erfcf(-x * FRAC_1_SQRT_2),
        Activation::GeluTanhAndMul => {
            times_sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * x * (1.0 + 0.044715 * x * x))
        }
        Activation::GeluQuick => times_sigmoid(1.702 * x),
    }
}

/// `angles` is the position's row of the table, if it has one.
pub(crate) fn rotate(head: &mut [f32], angles: Option<&[f32]>, interleaved: bool) {
    let Some(angles) = angles else { return head.fill(f32::NAN) };
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for (pair, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
        let (first, second) =
            if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + sines.len()) };
        (head[first], head[second]) =
            (head[first] * cos - head[second] * sin, head[second] * cos + head[first] * sin);
    }
}

/// Rounds to the nearest e4m3fn value, with ties to even, and saturates.
pub(crate) fn to_fp8(value: f32) -> u8 {
    let magnitude = value.abs().min(448.0);
    let binade = ((magnitude.to_bits() >> 23) as i32 - 127).max(-6);
    let steps = (magnitude * 2f32.powi(3 - binade)).round_ties_even() as i32;
    let code = if value.is_nan() { 0x7F } else { ((binade + 6) * 8 + steps) as u8 };
    code | u8::from(value.is_sign_negative()) << 7
}

pub(crate) fn from_fp8(code: u8) -> f32 {
    let magnitude = match (code >> 3 & 15, code & 7) {
        (15, 7) => f32::NAN,
        (0, steps) => f32::from(steps) / 512.0,
        (binade, steps) => f32::from(8 + steps) * 2f32.powi(i32::from(binade) - 10),
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}
