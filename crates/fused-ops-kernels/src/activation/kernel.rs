use crate::common::{
    dependent_launch::await_earlier_kernels,
    grid::grid_item,
    math::{exp, reciprocal},
    view::*,
};
use cubecl::prelude::*;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// `2 sqrt(2 / pi)`, since `(1 + tanh(u)) / 2` is the sigmoid of `2u`.
pub(super) const TANH_SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
pub(super) const TANH_CUBIC: f32 = 0.044715;
/// Formula 7.1.26 of Abramowitz and Stegun, which gives erfc to within 1.5e-7.
const ERFC_SLOPE: f32 = 0.327_591_1;
const ERFC_TERMS: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];

/// A function of each element.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x sigmoid(x)`.
    Silu,
    /// GELU by the error function.
    Gelu,
    /// GELU by its tanh approximation.
    GeluTanh,
    /// `x sigmoid(1.702 x)`.
    GeluQuick,
}

#[derive(CubeLaunch, CubeType)]
pub struct Extent {
    items: usize,
    heads: usize,
    /// In a row of the output.
    vectors: usize,
    #[cube(comptime)]
    nested: bool,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn activate<F: Float, N: Size>(
    input: &Strided<F, N>,
    output: &mut Strided<F, N>,
    extent: &Extent,
    #[comptime] activation: Activation,
    #[comptime] gated: bool,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let item = grid_item();
    if item >= extent.items {
        terminate!();
    }
    let (row, vector) = (item / extent.vectors, item % extent.vectors);
    let coord = if comptime![extent.nested] {
        RowCoord::from_row(row, extent.heads)
    } else {
        RowCoord { token: 0, head: row }
    };
    let values = input.load(coord, vector);
    let ups =
        if gated { input.load(coord, vector + extent.vectors) } else { Vector::<f32, N>::new(1.0) };
    output.store(coord, vector, activated::<N>(values, activation) * ups);
}

#[cube]
pub fn activated<N: Size>(
    values: Vector<f32, N>,
    #[comptime] activation: Activation,
) -> Vector<f32, N> {
    let mut results = Vector::<f32, N>::empty();
    #[unroll]
    for lane in 0..N::value() {
        results.insert(lane, apply(values.extract(lane), activation));
    }
    results
}

#[cube]
fn apply(x: f32, #[comptime] activation: Activation) -> f32 {
    match activation {
        Activation::Silu => times_sigmoid(x, x),
        Activation::Gelu => x * cumulative(x),
        Activation::GeluTanh => times_sigmoid(x, TANH_SLOPE * x * (1.0 + TANH_CUBIC * x * x)),
        Activation::GeluQuick => times_sigmoid(x, 1.702 * x),
    }
}

#[cube]
fn times_sigmoid(x: f32, z: f32) -> f32 {
    x * reciprocal(1.0 + exp(-z))
}

fn half_term(term: usize) -> f32 {
    ERFC_TERMS[term] / 2.0
}

/// The normal distribution's. CubeCL's `erf` would divide under its LLVM compiler.
#[cube]
pub(super) fn cumulative(x: f32) -> f32 {
    let t = reciprocal(fma(x.abs(), f32::new(comptime![ERFC_SLOPE * FRAC_1_SQRT_2]), 1.0f32));
    let mut series = f32::new(comptime![half_term(0)]);
    #[unroll]
    for term in 1..5usize {
        series = fma(series, t, f32::new(comptime![half_term(term)]));
    }
    let tail = series * t * exp(x * x * -0.5f32);
    select(x > 0.0f32, 1.0f32 - tail, tail)
}
