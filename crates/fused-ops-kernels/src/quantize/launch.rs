use super::{
    kernel::{norm_and_quantize, quantize},
    target::{Target, run_of},
};
use crate::{
    activation::Activation,
    common::{
        Hardware, Refusal, Residual, Rms, TensorView,
        blocks::{BLOCK, Blocks, Layout},
        dry_run::launch_or_collect,
        grid::{item_grid, row_grid},
        view::Binder,
    },
};
use cubecl::prelude::*;

/// Quantises the `[rows, 1, width]` of `input`. With a `gate`, they are twice as wide, and the second
/// half multiplies the activation of the first.
pub fn pointwise(
    client: &Client,
    input: &TensorView,
    gate: Option<Activation>,
    output: &Blocks,
) -> Result<(), Refusal> {
    let hardware = Hardware::of(client);
    let width = input.shape[2] / if gate.is_some() { 2 } else { 1 };
    assert_fits(input, width, output);
    let mut binder = Binder::new(&hardware, [input], width, output.layout.codes())?;
    let (grid, cube) = item_grid(&hardware, output.layout.codes() / run_of(hardware.lanes));
    // SAFETY: `TensorView` and `Blocks` vouch for their buffers, which have one shape. The kernel clamps
    // what it reads, and tests what it writes.
    unsafe {
        launch_or_collect!(quantize(
            client,
            grid,
            cube.dim(),
            binder.addresses,
            binder.vector,
            binder.bind(input),
            Target::arg(output, width, cube.lanes).0,
            width / binder.vector,
            gate,
            input.dtype,
        ));
    }
    Ok(())
}

/// The tensors of an RMS norm whose result is quantised.
#[derive(Clone, Copy)]
pub struct QuantizeNorm<'a> {
    /// A matrix.
    pub input: &'a TensorView,
    /// What to add to it first.
    pub residual: Option<Residual<'a>>,
    /// One row, in any float dtype.
    pub weight: &'a TensorView,
    /// The settings.
    pub rms: Rms,
    /// Where the result goes.
    pub output: &'a Blocks,
}

impl QuantizeNorm<'_> {
    /// Runs it, in one launch, at the given cube dimension if there is one.
    pub fn launch(self, client: &Client, cube_dim: Option<u32>) -> Result<(), Refusal> {
        let (Self { input, residual, weight, rms, output }, hardware) =
            (self, Hardware::of(client));
        let (dtype, shape @ [rows, _, width]) = (input.dtype, input.shape);
        assert_fits(input, width, output);
        let tensors = [input].into_iter().chain(residual.iter().flat_map(Residual::tensors));
        tensors.clone().for_each(|tensor| tensor.assert_like(dtype, shape));
        weight.assert_like(weight.dtype, [1, 1, width]);
        let mut binder = Binder::new(&hardware, tensors.chain([weight]), 0, output.layout.codes())?;

        let usual =
            || Ok(hardware.cube_shape_near(output.layout.blocks * BLOCK / run_of(hardware.lanes)));
        let cube = cube_dim.map_or_else(usual, |units| hardware.cube_shape(units))?;
        let (target, runs) = Target::arg(output, width, cube.lanes);
        // SAFETY: as in `pointwise`.
        unsafe {
            launch_or_collect!(norm_and_quantize(
                client,
                row_grid(rows, 1),
                cube.dim(),
                binder.addresses,
                binder.vector,
                binder.bind(input),
                residual.map(|residual| residual.bind(&mut binder)).into(),
                binder.bind(weight),
                target,
                rms.arg(width),
                width / binder.vector,
                cube,
                runs > cube.units as usize,
                [dtype, weight.dtype],
            ));
        }
        Ok(())
    }
}

fn assert_fits(input: &TensorView, width: usize, output: &Blocks) {
    let [rows, heads, _] = input.shape;
    assert!(
        heads == 1 && output.layout == Layout::activations([rows, width]),
        "a buffer of the wrong shape"
    );
}
