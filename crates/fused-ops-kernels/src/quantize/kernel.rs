use super::target::*;
use crate::{
    activation::{Activation, activated},
    common::{
        CubeShape,
        dependent_launch::await_earlier_kernels,
        grid::*,
        reduce::Reducer,
        residual::{ResidualView, load_sum, store_sum},
        rms::*,
        view::*,
    },
};
use cubecl::prelude::*;

/// A unit does one run. `vectors` counts those of a row of the result.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn quantize<F: Float, N: Size>(
    input: &Strided<F, N>,
    target: &mut Target,
    vectors: usize,
    #[comptime] gate: Option<Activation>,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (row, run) = (grid_item() / target.runs, grid_item() % target.runs);
    let coord = RowCoord { token: min(row, target.rows - 1), head: 0 };
    let (length, vector_size) = (comptime![target.run], N::value());
    let per_run = comptime![length / vector_size];
    let mut values = Array::<Vector<f32, N>>::new(per_run);
    #[unroll(unrolls(length))]
    for index in 0..per_run {
        let vector = min(run * per_run + index, vectors - 1);
        let mut loaded = input.load(coord, vector);
        if comptime![gate.is_some()] {
            let ups = input.load(coord, vector + vectors);
            loaded = activated::<N>(loaded, comptime![gate.unwrap()]) * ups;
        }
        values[index] = loaded;
    }
    target.write::<N>(row, run, &values);
}

/// A cube does one row. A unit keeps its first run in registers. If the row `overflows` those, it
/// reads its other runs twice.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn norm_and_quantize<F: Float, W: Float, N: Size>(
    input: &Strided<F, N>,
    residual: &mut ComptimeOption<ResidualView<F, N>>,
    weight: &Strided<W, N>,
    target: &mut Target,
    rms: &RmsParams,
    vectors: usize,
    #[comptime] cube: CubeShape,
    #[comptime] overflows: bool,
    #[define(F, W)] _dtypes: [ElemType; 2],
) {
    await_earlier_kernels();
    let row = grid_row();
    if row >= target.rows {
        terminate!();
    }
    let (units, unit) = (comptime![cube.units as usize], UNIT_POS as usize);
    let norm = RunNorm { coord: RowCoord { token: row, head: 0 }, vectors, length: target.run };
    let runs_per_unit = target.runs.div_ceil(units);

    let mut values = norm.sums::<F, N>(input, &*residual, unit);
    let gains = norm.gains::<W, N>(weight, rms, unit);
    norm.store_residual::<F, N>(residual, &values, unit);
    let mut squares = norm.squares::<N>(&values, unit, 1.0);
    if overflows {
        for step in 1..runs_per_unit {
            let run = unit + step * units;
            squares += norm.squares::<N>(&norm.sums::<F, N>(input, &*residual, run), run, 1.0);
        }
    }
    let mut reducer = Reducer::<f32>::new(cube);
    squares = reducer.sum(squares);

    let (mut factor, rescale) = (rms.factor(squares), rms.rescale(squares));
    if rescale != 1.0 {
        norm.rescale::<N>(&mut values, rescale);
        squares = norm.squares::<N>(&values, unit, rescale);
        if overflows {
            for step in 1..runs_per_unit {
                let run = unit + step * units;
                let mut values = norm.sums::<F, N>(input, &*residual, run);
                norm.rescale::<N>(&mut values, rescale);
                squares += norm.squares::<N>(&values, run, rescale);
            }
        }
        factor = rms.rescaled_factor(reducer.sum(squares), rescale);
    }

    norm.scale::<N>(&mut values, &gains, factor);
    target.write::<N>(row, unit, &values);
    if overflows {
        for step in 1..runs_per_unit {
            let run = unit + step * units;
            let mut values = norm.sums::<F, N>(input, &*residual, run);
            norm.store_residual::<F, N>(residual, &values, run);
            norm.rescale::<N>(&mut values, rescale);
            norm.scale::<N>(&mut values, &norm.gains::<W, N>(weight, rms, run), factor);
            target.write::<N>(row, run, &values);
        }
    }
}

/// The steps of a norm, on one run of a row.
#[derive(CubeType)]
struct RunNorm {
    coord: RowCoord,
    vectors: usize,
    #[cube(comptime)]
    length: usize,
}

#[cube]
impl RunNorm {
    /// The input plus any residual. Past the row's end, the last vector repeats.
    fn sums<F: Float, N: Size>(
        &self,
        input: &Strided<F, N>,
        residual: &ComptimeOption<ResidualView<F, N>>,
        run: usize,
    ) -> Array<Vector<f32, N>> {
        let per_run = self.per_run::<N>();
        let mut values = Array::<Vector<f32, N>>::new(per_run);
        #[unroll(unrolls(self.length))]
        for index in 0..per_run {
            let vector = min(run * per_run + index, self.vectors - 1);
            values[index] = load_sum::<F, N>(input, residual, self.coord, vector);
        }
        values
    }

    fn gains<W: Float, N: Size>(
        &self,
        weight: &Strided<W, N>,
        rms: &RmsParams,
        run: usize,
    ) -> Array<Vector<f32, N>> {
        let per_run = self.per_run::<N>();
        let mut gains = Array::<Vector<f32, N>>::new(per_run);
        #[unroll(unrolls(self.length))]
        for index in 0..per_run {
            let vector = min(run * per_run + index, self.vectors - 1);
            gains[index] = rms.gain::<N>(weight.load_column(vector));
        }
        gains
    }

    /// Stores the new residual, if there is one.
    fn store_residual<F: Float, N: Size>(
        &self,
        residual: &mut ComptimeOption<ResidualView<F, N>>,
        values: &Array<Vector<f32, N>>,
        run: usize,
    ) {
        let per_run = self.per_run::<N>();
        #[unroll(unrolls(self.length))]
        for index in 0..per_run {
            if run * per_run + index < self.vectors {
                store_sum::<F, N>(residual, self.coord, run * per_run + index, values[index]);
            }
        }
    }

    fn squares<N: Size>(&self, values: &Array<Vector<f32, N>>, run: usize, rescale: f32) -> f32 {
        let per_run = self.per_run::<N>();
        let mut squares = 0.0f32;
        #[unroll(unrolls(self.length))]
        for index in 0..per_run {
            let is_inside = run * per_run + index < self.vectors;
            squares += select(is_inside, rescaled_squares::<N>(values[index], rescale), 0.0);
        }
        squares
    }

    fn rescale<N: Size>(&self, values: &mut Array<Vector<f32, N>>, rescale: f32) {
        #[unroll(unrolls(self.length))]
        for index in 0..self.per_run::<N>() {
            values[index] *= Vector::new(rescale);
        }
    }

    fn scale<N: Size>(
        &self,
        values: &mut Array<Vector<f32, N>>,
        gains: &Array<Vector<f32, N>>,
        factor: f32,
    ) {
        #[unroll(unrolls(self.length))]
        for index in 0..self.per_run::<N>() {
            values[index] = values[index] * Vector::new(factor) * gains[index];
        }
    }

    fn per_run<N: Size>(&self) -> comptime_type!(usize) {
        let vector = N::value();
        comptime![self.length / vector]
    }
}
