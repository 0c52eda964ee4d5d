//! The gradients of an RMS norm. A cube takes rows in turn, and keeps a partial sum of the weight's
//! gradient. A row is read three times, and comes from the cache after the first.

use crate::common::{
    CubeShape, Hardware, Refusal, Rms, TensorView,
    dependent_launch::await_earlier_kernels,
    dry_run::launch_or_collect,
    grid::{grid_row, row_grid},
    reduce::{Reducer, sum_of},
    rms::{RmsParams, rescaled_squares},
    view::{Binder, RowCoord, Strided},
};
use cubecl::prelude::*;

/// Keeps the rounding of a partial sum small.
const MOST_ROWS: usize = 256;

/// The tensors of a norm's backward pass, each a matrix.
pub struct NormBackward<'a> {
    /// What was normalised.
    pub input: &'a TensorView,
    /// Of the norm's result.
    pub gradient: &'a TensorView,
    /// One row, in any float dtype.
    pub weight: &'a TensorView,
    /// The settings.
    pub rms: Rms,
    /// Gets the input's gradient.
    pub output: &'a TensorView,
    /// Gets [`partial_rows`](Self::partial_rows) of f32, whose sum is the weight's gradient.
    pub partials: &'a TensorView,
}

impl NormBackward<'_> {
    /// For an input of `rows`.
    pub fn partial_rows(client: &Client, rows: usize) -> usize {
        (8 * Hardware::of(client).processors as usize).max(rows.div_ceil(MOST_ROWS)).min(rows)
    }

    /// Runs it, in one launch.
    pub fn launch(&self, client: &Client) -> Result<(), Refusal> {
        let Self { input, gradient, weight, rms, output, partials } = *self;
        let (hardware, rows, width) = (Hardware::of(client), input.rows(), input.width());
        let cubes = Self::partial_rows(client, rows);
        [input, gradient, output]
            .iter()
            .for_each(|own| own.assert_like(input.dtype, [rows, 1, width]));
        weight.assert_matrix([1, width]);
        partials.assert_like(f32::elem_type_native(), [cubes, 1, width]);
        let mut binder = Binder::new(&hardware, [input, gradient, weight, output, partials], 0, 0)?;
        let vectors = width / binder.vector;
        let cube = hardware.cube_shape_near(vectors.div_ceil(2).min(512));
        // SAFETY: `TensorView`s vouch for their buffers, their shapes agree, and the binder's vector fits
        // each. The kernel tests its rows and its vectors.
        unsafe {
            launch_or_collect!(rms_norm_backward(
                client,
                row_grid(cubes, 1),
                cube.dim(),
                binder.addresses,
                binder.vector,
                binder.bind(input),
                binder.bind(gradient),
                binder.bind(weight),
                binder.bind(output),
                binder.bind(partials),
                rms.arg(width),
                ExtentLaunch::new(rows, vectors, cubes),
                cube,
                [input.dtype, weight.dtype],
            ));
        }
        Ok(())
    }
}

#[derive(CubeLaunch, CubeType)]
struct Extent {
    rows: usize,
    vectors: usize,
    cubes: usize,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
fn rms_norm_backward<F: Float, W: Float, N: Size>(
    input: &Strided<F, N>,
    gradient: &Strided<F, N>,
    weight: &Strided<W, N>,
    output: &mut Strided<F, N>,
    partials: &mut Strided<f32, N>,
    rms: &RmsParams,
    extent: &Extent,
    #[comptime] cube: CubeShape,
    #[define(F, W)] _dtypes: [ElemType; 2],
) {
    await_earlier_kernels();
    let own = RowCoord { token: grid_row(), head: 0 };
    if own.token >= extent.cubes {
        terminate!();
    }
    let (unit, units) = (UNIT_POS as usize, comptime![cube.units as usize].runtime());
    let mut reducer = Reducer::<f32>::new(cube);
    for row in range_stepped(own.token, extent.rows, extent.cubes) {
        let coord = RowCoord { token: row, head: 0 };
        let squares = reducer.sum(own_squares::<F, N>(input, coord, extent.vectors, 1.0));
        let (mut factor, rescale) = (rms.factor(squares), rms.rescale(squares));
        if rescale != 1.0 {
            let squares = reducer.sum(own_squares::<F, N>(input, coord, extent.vectors, rescale));
            factor = rms.rescaled_factor(squares, rescale);
        }
        let (rescale, factor) = (Vector::<f32, N>::new(rescale), Vector::<f32, N>::new(factor));

        let mut products = 0.0f32;
        for vector in range_stepped(unit, extent.vectors, units) {
            let gained = gradient.load(coord, vector) * rms.gain::<N>(weight.load_column(vector));
            products += sum_of::<N>(gained * (input.load(coord, vector) * rescale * factor));
        }
        let mean = Vector::<f32, N>::new(rms.mean(reducer.sum(products)));

        for vector in range_stepped(unit, extent.vectors, units) {
            let normed = input.load(coord, vector) * rescale * factor;
            let upstream = gradient.load(coord, vector);
            let gained = upstream * rms.gain::<N>(weight.load_column(vector));
            output.store(coord, vector, (gained - normed * mean) * factor * rescale);
            let mut sum = upstream * normed;
            if row != own.token {
                sum += partials.load(own, vector);
            }
            partials.store(own, vector, sum);
        }
    }
}

#[cube]
fn own_squares<F: Float, N: Size>(
    input: &Strided<F, N>,
    coord: RowCoord,
    vectors: usize,
    rescale: f32,
) -> f32 {
    let mut squares = 0.0f32;
    for vector in range_stepped(UNIT_POS as usize, vectors, CUBE_DIM as usize) {
        squares += rescaled_squares::<N>(input.load(coord, vector) * Vector::new(rescale), rescale);
    }
    squares
}
