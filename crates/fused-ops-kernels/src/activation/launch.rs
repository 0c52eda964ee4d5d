use super::kernel::{Activation, ExtentLaunch, activate};
use crate::{
    Hardware, Heads, Refusal, heads::Binder, listing::launch_or_list, parts::grid::item_grid,
};
use cubecl::prelude::*;

/// Writes the activation of `input` to `output`, which may be the same. If `gated`, `input` is
/// twice as wide, and its second half multiplies the activation of its first.
pub fn launch(
    client: &Client,
    activation: Activation,
    gated: bool,
    input: &Heads,
    output: &Heads,
) -> Result<(), Refusal> {
    let hardware = Hardware::of(client);
    let [tokens, heads, width] = output.shape;
    input.assert_like(output.dtype, [tokens, heads, if gated { 2 * width } else { width }]);
    let mut binder = Binder::new(&hardware, [input, output], 0, 0)?;
    let vectors = width / binder.vector;
    let items = output.rows() * vectors;
    let (grid, team) = item_grid(&hardware, items);
    // SAFETY: `Heads` vouch for their buffers, their shapes agree, and the binder's vector fits both.
    unsafe {
        launch_or_list!(activate(
            client,
            grid,
            team.cube_dim(),
            binder.addresses,
            binder.vector,
            binder.bind(input),
            binder.bind(output),
            ExtentLaunch::new(items, heads, vectors, !(input.is_flat() && output.is_flat())),
            activation,
            gated,
            output.dtype,
        ));
    }
    Ok(())
}
