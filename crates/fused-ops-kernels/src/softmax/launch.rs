use super::{
    SoftmaxPlan,
    kernel::{ExtentLaunch, Phase, softmax},
    plan::MAX_WIDTH,
    stats::PARTIAL_WORDS,
};
use crate::common::{
    Hardware, PerRow, Refusal, TensorView,
    dry_run::launch_or_collect,
    grid::row_grid,
    view::{VECTOR_BYTES, whole_buffer},
};
use cubecl::prelude::*;

/// The matrices of a softmax.
#[derive(Clone, Copy)]
pub struct Softmax<'a> {
    /// The logits.
    pub input: &'a TensorView,
    /// Without one, the result goes over `input`.
    pub output: Option<&'a TensorView>,
    /// In f32.
    pub temperatures: &'a PerRow,
}

impl Softmax<'_> {
    /// Runs it, in one launch, or two if rows are split.
    pub fn launch(self, client: &Client, plan: SoftmaxPlan) -> Result<(), Refusal> {
        let (Self { input, output, temperatures }, hardware) = (self, Hardware::of(client));
        assert!(input.width() <= MAX_WIDTH, "a row of {} logits is too wide", input.width());
        let result = output.unwrap_or(input);
        result.assert_matrix([input.rows(), input.width()]);
        let addresses = hardware.addresses(input.elements().max(result.elements()))?;
        let widest = hardware.max_vector.min(VECTOR_BYTES / result.dtype.size());
        let vector = [8, 4, 2]
            .into_iter()
            .find(|&vector| {
                vector <= widest && input.fits_vector(vector) && result.fits_vector(vector)
            })
            .unwrap_or(1);

        let (tiles_per_cube, cubes) = plan.division(input.width());
        let (phases, partial_rows): (&[Phase], usize) = match cubes {
            1 => (&[Phase::Whole], 1),
            _ => (&[Phase::Measure, Phase::Write], input.rows()),
        };
        let has_whole_vectors = vector * input.dtype.size() == VECTOR_BYTES;
        let stashed_tiles = plan.stashed_tiles(&hardware, input.width(), input.dtype.size());
        let partials = client.empty(partial_rows * cubes * PARTIAL_WORDS * size_of::<u32>());
        for &phase in phases {
            // `Measure` writes no result, so one kernel serves it in place and out of place.
            let output = output.filter(|_| phase != Phase::Measure);
            let result = output.unwrap_or(input);
            // SAFETY: `TensorView` and `PerRow` vouch for their buffers, and `fits_vector` for the last
            // vector of a row. Only the split phases touch the partials, one for each cube.
            unsafe {
                launch_or_collect!(softmax(
                    client,
                    row_grid(input.rows(), cubes),
                    plan.cube.dim(),
                    addresses,
                    vector,
                    input.matrix_buffer(),
                    input.result_buffer(output),
                    temperatures.arg(input.rows()),
                    whole_buffer(&partials, size_of::<u32>()),
                    ExtentLaunch::new(
                        input.rows(),
                        input.width() as u32,
                        input.row_stride() / vector,
                        result.row_stride() / vector,
                        tiles_per_cube as u32,
                        plan.cube,
                        plan.values_per_unit,
                        if has_whole_vectors { stashed_tiles as u32 } else { 0 },
                    ),
                    phase,
                    [input.dtype, result.dtype],
                ));
            }
        }
        Ok(())
    }
}
