//! Joins the two parts of each head, as multi-head latent attention needs.

use crate::{Hardware, Heads, Refusal, heads::*, listing::launch_or_list, parts::grid::*};
use cubecl::prelude::*;

/// Writes each head of `left`, followed by the same head of `right`, to `output`.
pub fn launch(client: &Client, left: &Heads, right: &Heads, output: &Heads) -> Result<(), Refusal> {
    let hardware = Hardware::of(client);
    let ([tokens, heads, width], left_width) = (output.shape, left.shape[2]);
    left.assert_like(output.dtype, [tokens, heads, left_width]);
    right.assert_like(output.dtype, [tokens, heads, width - left_width]);
    let mut binder = Binder::new(&hardware, [left, right, output], 0, 0)?;
    let vectors = width / binder.vector;
    let items = output.rows() * vectors;
    let (grid, team) = item_grid(&hardware, items.div_ceil(TURNS));
    // SAFETY: `Heads` vouch for their buffers, their shapes agree, and the binder's vector fits each.
    unsafe {
        launch_or_list!(concat(
            client,
            grid,
            team.cube_dim(),
            binder.addresses,
            binder.vector,
            binder.bind(left),
            binder.bind(right),
            binder.bind(output),
            items,
            heads,
            [left_width / binder.vector, vectors],
            output.dtype,
        ));
    }
    Ok(())
}

/// The vectors that a unit copies.
const TURNS: usize = 2;

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
fn concat<F: Float, N: Size>(
    left: &Strided<F, N>,
    right: &Strided<F, N>,
    output: &mut Strided<F, N>,
    items: usize,
    heads: usize,
    #[comptime] vectors: [usize; 2],
    #[define(F)] _dtype: ElemType,
) {
    let (of_left, of_both) = (comptime![vectors[0]], comptime![vectors[1]]);
    let first = grid_row() * TURNS * CUBE_DIM as usize + UNIT_POS as usize;
    // Through f32, which is exact, so that both loads are in flight before either store.
    let mut values = Array::<Vector<f32, N>>::new(TURNS);
    #[unroll]
    for turn in 0..TURNS {
        let item = min(first + turn * CUBE_DIM as usize, items - 1);
        let (place, vector) = (Place::of_row(item / of_both, heads), item % of_both);
        let from_left = left.load(place, min(vector, of_left - 1));
        let from_right = right.load(place, max(vector, of_left) - of_left);
        values[turn] = select(vector < of_left, from_left, from_right);
    }
    #[unroll]
    for turn in 0..TURNS {
        let item = first + turn * CUBE_DIM as usize;
        if item < items {
            output.store(Place::of_row(item / of_both, heads), item % of_both, values[turn]);
        }
    }
}
