use crate::common::{
    dependent_launch::await_earlier_kernels, grid::grid_row, reduce::*, residual::*, rms::*,
    row_tiling::*, view::*,
};
use cubecl::prelude::*;

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn rms_norm<F: Float, W: Float, N: Size>(
    input: &Strided<F, N>,
    output: &mut Strided<F, N>,
    residual: &mut ComptimeOption<ResidualView<F, N>>,
    weight: &Strided<W, N>,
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
    let mut gains = Array::<Vector<f32, N>>::new(in_registers);
    #[unroll]
    for step in 0..in_registers {
        let vector = min(unit + step * units, extent.vectors - 1);
        values[step] = load_sum::<F, N>(input, &*residual, coord, vector);
        gains[step] = rms.gain::<N>(weight.load_column(vector));
    }
    let mut squares = 0.0f32;
    #[unroll]
    for step in 0..in_registers {
        let vector = unit + step * units;
        squares += select(vector < extent.vectors, sum_of_squares::<N>(values[step]), 0.0);
        // Stored here, so that the store overlaps the reduction.
        if writes && vector < extent.vectors {
            store_sum::<F, N>(residual, coord, vector, values[step]);
        }
    }
    if comptime![extent.overflows] {
        for vector in range_stepped(unit + in_registers * units, extent.vectors, units.runtime()) {
            squares += sum_of_squares::<N>(load_sum::<F, N>(input, &*residual, coord, vector));
        }
    }
    squares = row_sum(squares, tiling);

    let (mut factor, rescale) = (rms.factor(squares), rms.rescale(squares));
    let row_lanes = comptime![tiling.group_lanes()];
    if any_group(rescale != 1.0, row_lanes) {
        squares = 0.0;
        #[unroll]
        for step in 0..in_registers {
            values[step] *= Vector::new(rescale);
            let is_inside = unit + step * units < extent.vectors;
            squares += select(is_inside, rescaled_squares::<N>(values[step], rescale), 0.0);
        }
        if comptime![extent.overflows] {
            for vector in
                range_stepped(unit + in_registers * units, extent.vectors, units.runtime())
            {
                let sum = load_sum::<F, N>(input, &*residual, coord, vector);
                squares += rescaled_squares::<N>(sum * Vector::new(rescale), rescale);
            }
        }
        factor = rms.rescaled_factor(row_sum(squares, tiling), rescale);
    }

    let factor = Vector::<f32, N>::new(factor);
    if writes {
        #[unroll]
        for step in 0..in_registers {
            let vector = unit + step * units;
            if vector < extent.vectors {
                output.store(coord, vector, values[step] * factor * gains[step]);
            }
        }
        if comptime![extent.overflows] {
            for vector in
                range_stepped(unit + in_registers * units, extent.vectors, units.runtime())
            {
                let sum = load_sum::<F, N>(input, &*residual, coord, vector);
                store_sum::<F, N>(residual, coord, vector, sum);
                let gain = rms.gain::<N>(weight.load_column(vector));
                output.store(coord, vector, sum * Vector::new(rescale) * factor * gain);
            }
        }
    }
}
