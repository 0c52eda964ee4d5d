//! The gradient of a softmax's logits. A cube does one row, and reads it twice.

use crate::common::{
    CubeShape, Hardware, PerRow, Refusal, TensorView,
    dependent_launch::await_earlier_kernels,
    dry_run::launch_or_collect,
    grid::{grid_row, row_grid},
    per_row::RowValues,
    reduce::{Reducer, sum_of},
    view::{Binder, RowCoord, Strided},
};
use cubecl::prelude::*;

/// The tensors of a softmax's backward pass, each a matrix of one dtype.
pub struct SoftmaxBackward<'a> {
    /// The softmax's result.
    pub probabilities: &'a TensorView,
    /// Of that result.
    pub gradient: &'a TensorView,
    /// An f32 for each row.
    pub temperatures: &'a PerRow,
    /// Gets the gradient of the logits.
    pub output: &'a TensorView,
}

impl SoftmaxBackward<'_> {
    /// Runs it, in one launch.
    pub fn launch(&self, client: &Client) -> Result<(), Refusal> {
        let Self { probabilities, gradient, temperatures, output } = *self;
        let (hardware, rows, width) = (Hardware::of(client), output.rows(), output.width());
        let tensors = [probabilities, gradient, output];
        tensors.iter().for_each(|own| own.assert_like(output.dtype, [rows, 1, width]));
        let mut binder = Binder::new(&hardware, tensors, 0, 0)?;
        let vectors = width / binder.vector;
        let cube = hardware.cube_shape_near(vectors.div_ceil(2));
        // SAFETY: `TensorView`s and `PerRow` vouch for their buffers, their shapes agree, and the binder's
        // vector fits each. The kernel tests its row and its vectors.
        unsafe {
            launch_or_collect!(softmax_backward(
                client,
                row_grid(rows, 1),
                cube.dim(),
                binder.addresses,
                binder.vector,
                binder.bind(probabilities),
                binder.bind(gradient),
                binder.bind(output),
                temperatures.arg(rows),
                rows,
                vectors,
                cube,
                output.dtype,
            ));
        }
        Ok(())
    }
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
fn softmax_backward<F: Float, N: Size>(
    probabilities: &Strided<F, N>,
    gradient: &Strided<F, N>,
    output: &mut Strided<F, N>,
    temperatures: &RowValues<f32>,
    rows: usize,
    vectors: usize,
    #[comptime] cube: CubeShape,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let coord = RowCoord { token: grid_row(), head: 0 };
    if coord.token >= rows {
        terminate!();
    }
    let (unit, units) = (UNIT_POS as usize, comptime![cube.units as usize].runtime());
    let mut products = 0.0f32;
    for vector in range_stepped(unit, vectors, units) {
        products +=
            sum_of::<N>(weighed(probabilities.load(coord, vector), gradient.load(coord, vector)));
    }
    let mean = Vector::<f32, N>::new(Reducer::<f32>::new(cube).sum(products));
    // At temperature 0 the result is constant.
    let temperature = temperatures.at(coord.token);
    let slope = Vector::<f32, N>::new(select(temperature == 0.0, 0.0, 1.0 / temperature));
    for vector in range_stepped(unit, vectors, units) {
        let centred = gradient.load(coord, vector) - mean;
        output.store(coord, vector, weighed(probabilities.load(coord, vector), centred) * slope);
    }
}

/// A token that cannot be drawn adds nothing, though its logarithm's gradient is infinite.
#[cube]
fn weighed<N: Size>(probabilities: Vector<f32, N>, values: Vector<f32, N>) -> Vector<f32, N> {
    let zero = Vector::<f32, N>::new(0.0f32);
    select_many(probabilities.equal(&zero), zero, probabilities * values)
}
