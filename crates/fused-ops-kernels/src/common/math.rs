//! Exponentials and reciprocals, by NVIDIA's special function unit where there is one. A result below
//! the smallest normal f32 may be 0.

use super::{assembly::has_ptx, extension::ptx::ptx};
use cubecl::{intrinsic, prelude::*};
use std::f32::consts::{LN_2, LOG2_E};

/// What [`LOG2_E`] lacks. It is positive, so an infinity stays one.
const LOG2_E_REST: f32 = (std::f64::consts::LOG2_E - LOG2_E as f64) as f32;
/// Subtracting a float's bits from these gives the bits of its reciprocal, to within 5%.
const RECIPROCAL_BITS: u32 = 0x7EF3_11C7;

/// Two ulps, after one more rounding of `x`. CUDA's own takes nearly three times the instructions.
#[cube]
pub fn exp(x: f32) -> f32 {
    if has_ptx(0u32) { approximate("ex2", fma(x, LOG2_E, x * LOG2_E_REST)) } else { x.exp() }
}

#[cube]
pub fn exp2(x: f32) -> f32 {
    if has_ptx(0u32) { approximate("ex2", x) } else { (x * LN_2).exp() }
}

/// Of a value from 1 up, to an ulp or two until it nears the smallest normal, and 0 at infinity. A
/// division branches to a slow path, which keeps the lanes of a vector from overlapping.
#[cube]
pub fn reciprocal(value: f32) -> f32 {
    if has_ptx(0u32) {
        approximate("rcp", value)
    } else {
        let bits = min(u32::reinterpret(value), RECIPROCAL_BITS);
        let (value, guess) = (f32::reinterpret(bits), f32::reinterpret(RECIPROCAL_BITS - bits));
        // Newton's steps: the first cubes the error, and the second squares it.
        let error = fma(-value, guess, 1.0);
        let better = fma(guess, fma(error, error, error), guess);
        fma(better, fma(-value, better, 1.0), better)
    }
}

/// Two ulps. CubeCL's LLVM compiler would take a square root and divide, each with a slow path.
#[cube]
pub fn inverse_sqrt(value: f32) -> f32 {
    if has_ptx(0u32) { approximate_root(value) } else { value.inverse_sqrt() }
}

#[cube]
fn approximate_root(x: f32) -> f32 {
    intrinsic!(|scope| ptx!(scope, "rsqrt.approx.f32 $out, $x;", x).pure().returning())
}

#[cube]
fn approximate(#[comptime] function: &str, x: f32) -> f32 {
    intrinsic!(|scope| {
        ptx!(scope, format!("{function}.approx.ftz.f32 $out, $x;"), x).pure().returning()
    })
}
