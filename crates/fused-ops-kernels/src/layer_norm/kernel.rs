//! The RMS norm of a centred row, by the corrected two-pass algorithm. One pass over `x` and `x²` would
//! cancel in a row whose mean is large beside its spread.

use crate::common::{
    dependent_launch::await_earlier_kernels, grid::grid_row, reduce::any_group, residual::*,
    rms::*, row_tiling::*, variant::Variant, view::*, weight::INFINITY_BITS,
};
use cubecl::prelude::*;

#[derive(CubeLaunch, CubeType)]
pub struct Affine<W: Float, N: Size> {
    weight: Strided<W, N>,
    bias: ComptimeOption<Strided<W, N>>,
    #[cube(comptime)]
    _variant: Variant,
}

#[cube]
impl<W: Float, N: Size> Affine<W, N> {
    fn apply(&self, normed: Vector<f32, N>, vector: usize) -> Vector<f32, N> {
        let scaled = normed * self.weight.load_column(vector);
        #[comptime]
        match &self.bias {
            ComptimeOption::Some(bias) => scaled + bias.load_column(vector),
            ComptimeOption::None => scaled,
        }
    }
}

/// What turns a row's values into its deviations.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Center {
    /// The [`RmsParams::rescale`] of the row.
    scale: f32,
    mean: f32,
    /// The mean of what the rounded mean left.
    correction: f32,
}

#[cube]
fn deviations<N: Size>(values: Vector<f32, N>, center: Center) -> Vector<f32, N> {
    values * Vector::new(center.scale) - Vector::new(center.mean) - Vector::new(center.correction)
}

/// A unit's part of a row.
#[derive(CubeType)]
struct Part<N: Size> {
    coord: RowCoord,
    /// The unit's place in the row, which is its first vector.
    unit: usize,
    /// Its first vectors. It reads any others again for each pass.
    values: Array<Vector<f32, N>>,
    /// The row's first value.
    first: f32,
    per_column: f32,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn layer_norm<F: Float, W: Float, N: Size>(
    input: &Strided<F, N>,
    output: &mut Strided<F, N>,
    residual: &mut ComptimeOption<ResidualView<F, N>>,
    affine: &Affine<W, N>,
    rms: &RmsParams,
    extent: &RowExtent,
    #[comptime] tiling: RowTiling,
    #[define(F, W)] _dtypes: [ElemType; 2],
) {
    await_earlier_kernels();
    let (units, in_registers) =
        (comptime![tiling.row_units as usize], comptime![extent.in_registers]);
    let unit = UNIT_POS as usize % units;
    let wanted =
        grid_row() * comptime![tiling.cube.units as usize / units] + UNIT_POS as usize / units;
    // Units past the last row repeat it without writing, since a plane's lanes must all reduce.
    let (row, writes) = (min(wanted, extent.rows - 1), wanted < extent.rows);
    let coord = if comptime![extent.nested] {
        RowCoord::from_row(row, extent.heads)
    } else {
        RowCoord { token: 0, head: row }
    };
    let mut values = Array::<Vector<f32, N>>::new(in_registers);
    #[unroll]
    for step in 0..in_registers {
        let vector = min(unit + step * units, extent.vectors - 1);
        values[step] = load_sum::<F, N>(input, &*residual, coord, vector);
    }
    let per_column = 1.0 / (extent.vectors * N::value()) as f32;
    let first = load_sum::<F, N>(input, &*residual, coord, 0).extract(0usize);
    let part = Part::<N> { coord, unit, values, first, per_column };

    let (plain, squares) = moments::<F, N>(input, &*residual, &part, 1.0, extent, tiling);
    // Deviations that overflowed leave NaN, which must count as too large.
    let rescale = rms.rescale(f32::reinterpret(min(u32::reinterpret(squares), INFINITY_BITS)));
    let (mut mean, mut correction) = (plain.mean, plain.correction);
    let mut factor = rms.factor(squares);
    if any_group(rescale != 1.0, comptime![tiling.group_lanes()]) {
        let (scaled, squares) = moments::<F, N>(input, &*residual, &part, rescale, extent, tiling);
        mean = scaled.mean;
        correction = scaled.correction;
        factor = rms.rescaled_factor(squares, rescale);
    }

    let (center, factor) =
        (Center { scale: rescale, mean, correction }, Vector::<f32, N>::new(factor));
    if writes {
        #[unroll]
        for step in 0..in_registers {
            let (vector, sum) = (unit + step * units, part.values[step]);
            if vector < extent.vectors {
                store_sum::<F, N>(residual, coord, vector, sum);
                output.store(
                    coord,
                    vector,
                    affine.apply(deviations::<N>(sum, center) * factor, vector),
                );
            }
        }
        if comptime![extent.overflows] {
            for vector in
                range_stepped(unit + in_registers * units, extent.vectors, units.runtime())
            {
                let sum = load_sum::<F, N>(input, &*residual, coord, vector);
                store_sum::<F, N>(residual, coord, vector, sum);
                output.store(
                    coord,
                    vector,
                    affine.apply(deviations::<N>(sum, center) * factor, vector),
                );
            }
        }
    }
}

/// The centre of the row times `scale`, and the [`rescaled_squares`] of its deviations.
#[cube]
fn moments<F: Float, N: Size>(
    input: &Strided<F, N>,
    residual: &ComptimeOption<ResidualView<F, N>>,
    part: &Part<N>,
    scale: f32,
    extent: &RowExtent,
    #[comptime] tiling: RowTiling,
) -> (Center, f32) {
    // From 0, a shader compiler would add the values before it scaled them, and overflow.
    let origin = Center { scale, mean: part.first * scale, correction: 0.0 };
    let mean =
        origin.mean + reduce_row::<F, N>(input, residual, part, origin, extent, tiling, false);
    let rough = Center { scale, mean, correction: 0.0 };
    let correction = reduce_row::<F, N>(input, residual, part, rough, extent, tiling, false);
    let center = Center { scale, mean, correction };
    (center, reduce_row::<F, N>(input, residual, part, center, extent, tiling, true))
}

/// The mean of the row's deviations, or if `squared`, the sum of their squares.
#[cube]
fn reduce_row<F: Float, N: Size>(
    input: &Strided<F, N>,
    residual: &ComptimeOption<ResidualView<F, N>>,
    part: &Part<N>,
    center: Center,
    extent: &RowExtent,
    #[comptime] tiling: RowTiling,
    #[comptime] squared: bool,
) -> f32 {
    let (units, in_registers) =
        (comptime![tiling.row_units as usize], comptime![extent.in_registers]);
    let mut total = 0.0f32;
    #[unroll]
    for step in 0..in_registers {
        let term = term::<N>(part.values[step], center, part.per_column, squared);
        total += select(part.unit + step * units < extent.vectors, term, 0.0);
    }
    if comptime![extent.overflows] {
        for vector in
            range_stepped(part.unit + in_registers * units, extent.vectors, units.runtime())
        {
            let sum = load_sum::<F, N>(input, residual, part.coord, vector);
            total += term::<N>(sum, center, part.per_column, squared);
        }
    }
    row_sum(total, tiling)
}

#[cube]
fn term<N: Size>(
    values: Vector<f32, N>,
    center: Center,
    per_column: f32,
    #[comptime] squared: bool,
) -> f32 {
    let deviations = deviations::<N>(values, center);
    if comptime![squared] {
        rescaled_squares::<N>(deviations, center.scale)
    } else {
        let mut sum = 0.0f32;
        #[unroll]
        for lane in 0..N::value() {
            sum += deviations.extract(lane);
        }
        sum * per_column
    }
}
