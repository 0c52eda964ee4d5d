use super::{
    SoftmaxPlan,
    kernel::{ExtentLaunch, Phase, softmax},
    stats::PARTIAL_WORDS,
};
use crate::{
    Hardware, PerRow, Refusal, Rows, heads::VECTOR_BYTES, listing::launch_or_list,
    parts::grid::row_grid, rows::whole_buffer,
};
use cubecl::prelude::*;

/// Writes the softmax of `input` to `output`, or over `input` without one.
pub fn launch(
    client: &Client,
    plan: SoftmaxPlan,
    input: &Rows,
    output: Option<&Rows>,
    temperatures: &PerRow,
) -> Result<(), Refusal> {
    let hardware = Hardware::of(client);
    let plan = plan.validated(&hardware, input.width)?;
    let result = output.unwrap_or(input);
    result.assert_shape([input.count, input.width]);
    let addresses = hardware.addresses(input.elements().max(result.elements()))?;
    let widest = hardware.max_vector.min(VECTOR_BYTES / result.dtype.size());
    let vector = [8, 4, 2]
        .into_iter()
        .find(|&vector| vector <= widest && input.fits_vector(vector) && result.fits_vector(vector))
        .unwrap_or(1);

    let (tiles_per_cube, cubes) = plan.division(input.width);
    let (phases, partial_rows): (&[Phase], usize) = match cubes {
        1 => (&[Phase::Whole], 1),
        _ => (&[Phase::Measure, Phase::Write], input.count),
    };
    let partials = client.empty(partial_rows * cubes * PARTIAL_WORDS * size_of::<u32>());
    for &phase in phases {
        // The first of two writes no result, so one kernel serves it in place and out of place.
        let output = output.filter(|_| phase != Phase::Measure);
        let result = output.unwrap_or(input);
        // SAFETY: `Rows` and `PerRow` vouch for their buffers, and `fits_vector` for the last
        // vector of a row. Only the split phases touch the partials, one for each cube.
        unsafe {
            launch_or_list!(softmax(
                client,
                row_grid(input.count, cubes),
                plan.team.cube_dim(),
                addresses,
                vector,
                input.buffer(),
                input.result_buffer(output),
                temperatures.arg(input.count),
                whole_buffer(&partials, size_of::<u32>()),
                ExtentLaunch::new(
                    input.count,
                    input.width as u32,
                    input.stride / vector,
                    result.stride / vector,
                    tiles_per_cube as u32,
                    plan.team,
                    plan.held,
                ),
                phase,
                [input.dtype, result.dtype],
            ));
        }
    }
    Ok(())
}
