//! A kernel whose result is known, which tells whether a device runs kernels at all.

use super::{CubeShape, Hardware, dry_run::launch_or_collect, reduce::Reducer, view::whole_buffer};
use crate::common::dependent_launch::await_earlier_kernels;
use cubecl::{prelude::*, server::Handle};

const TERM: f32 = 0.75;

/// Sums a term from each unit of a cube, by shuffles and through shared memory. Returns the buffer
/// of the f32 sum, and what it should hold.
pub fn launch(client: &Client) -> (Handle, f32) {
    let cube = Hardware::of(client).cube_shape_near(128);
    // Fresh memory might hold the answer of an earlier run.
    let output = client.create_from_slice(&0f32.to_ne_bytes());
    // SAFETY: the kernel writes one f32, which the buffer holds.
    unsafe {
        launch_or_collect!(sum_terms(
            client,
            CubeCount::new_single(),
            cube.dim(),
            whole_buffer(&output, size_of::<f32>()),
            TERM,
            cube,
        ));
    }
    (output, TERM * (1..=cube.units).sum::<u32>() as f32)
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn sum_terms(output: &mut [f32], term: f32, #[comptime] cube: CubeShape) {
    await_earlier_kernels();
    let mut reducer = Reducer::<f32>::new(cube);
    let sum = reducer.sum(term * f32::cast_from(UNIT_POS + 1));
    if UNIT_POS == 0 {
        output[0] = sum;
    }
}
