//! The gradient of an activation's input.

use super::kernel::{Activation, TANH_CUBIC, TANH_SLOPE, cumulative};
use crate::common::{
    Hardware, Refusal, TensorView,
    dependent_launch::await_earlier_kernels,
    dry_run::launch_or_collect,
    grid::{grid_item, item_grid},
    math::{exp, reciprocal},
    view::{Binder, RowCoord, Strided},
};
use cubecl::prelude::*;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// The normal distribution's density at 0.
const PEAK_DENSITY: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;
/// Beyond this, every activation's slope is 0 or 1 in f32.
const FLAT_FROM: f32 = 128.0;

/// The tensors of an activation's backward pass, each a matrix of one dtype.
pub struct ActivateBackward<'a> {
    /// The function.
    pub activation: Activation,
    /// As in [`Activate`](super::Activate).
    pub gated: bool,
    /// What it was applied to.
    pub input: &'a TensorView,
    /// Of its result.
    pub gradient: &'a TensorView,
    /// Gets the input's gradient.
    pub output: &'a TensorView,
}

impl ActivateBackward<'_> {
    /// Runs it, in one launch.
    pub fn launch(&self, client: &Client) -> Result<(), Refusal> {
        let Self { activation, gated, input, gradient, output } = *self;
        let (hardware, rows, width) = (Hardware::of(client), gradient.rows(), gradient.width());
        gradient.assert_matrix([rows, width]);
        for tensor in [input, output] {
            tensor.assert_like(gradient.dtype, [rows, 1, if gated { 2 * width } else { width }]);
        }
        let mut binder = Binder::new(&hardware, [input, gradient, output], 0, 0)?;
        let vectors = width / binder.vector;
        let (grid, cube) = item_grid(&hardware, rows * vectors);
        // SAFETY: `TensorView`s vouch for their buffers, their shapes agree, and the binder's vector fits
        // each. The kernel tests its row.
        unsafe {
            launch_or_collect!(activate_backward(
                client,
                grid,
                cube.dim(),
                binder.addresses,
                binder.vector,
                binder.bind(input),
                binder.bind(gradient),
                binder.bind(output),
                rows,
                vectors,
                activation,
                gated,
                gradient.dtype,
            ));
        }
        Ok(())
    }
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
fn activate_backward<F: Float, N: Size>(
    input: &Strided<F, N>,
    gradient: &Strided<F, N>,
    output: &mut Strided<F, N>,
    rows: usize,
    vectors: usize,
    #[comptime] activation: Activation,
    #[comptime] gated: bool,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (coord, vector) =
        (RowCoord { token: grid_item() / vectors, head: 0 }, grid_item() % vectors);
    if coord.token >= rows {
        terminate!();
    }
    let (values, upstream) = (input.load(coord, vector), gradient.load(coord, vector));
    let (mut shares, mut slopes) = (Vector::<f32, N>::empty(), Vector::<f32, N>::empty());
    #[unroll]
    for lane in 0..N::value() {
        let (share, slope) = share_and_slope(values.extract(lane), activation);
        shares.insert(lane, share);
        slopes.insert(lane, slope);
    }
    if gated {
        output.store(coord, vector, slopes * upstream * input.load(coord, vector + vectors));
        output.store(coord, vector + vectors, values * shares * upstream);
    } else {
        output.store(coord, vector, slopes * upstream);
    }
}

/// Each activation is `x` times a share of it. Returns that, and the activation's derivative.
#[cube]
fn share_and_slope(value: f32, #[comptime] activation: Activation) -> (f32, f32) {
    let x = select(value > FLAT_FROM, FLAT_FROM, select(value < -FLAT_FROM, -FLAT_FROM, value));
    if comptime![activation == Activation::Gelu] {
        let share = cumulative(x);
        (share, fma(x * PEAK_DENSITY, exp(x * x * -0.5f32), share))
    } else {
        // The sigmoid's argument, and `x` times the derivative of that.
        let linear = x * f32::new(comptime![match activation {
            Activation::GeluTanh => TANH_SLOPE,
            Activation::GeluQuick => 1.702,
            _ => 1.0,
        }]);
        let cubic =
            f32::new(comptime![if activation == Activation::GeluTanh { TANH_CUBIC } else { 0.0 }]);
        let argument = linear * fma(cubic * x, x, 1.0f32);
        let growth = linear * fma(3.0f32 * cubic * x, x, 1.0f32);
        let tail = exp(-argument.abs());
        let larger = reciprocal(1.0f32 + tail);
        let share = select(argument >= 0.0, larger, tail * larger);
        (share, fma(growth, tail * larger * larger, share))
    }
}
