use crate::common::{dependent_launch::await_earlier_kernels, grid::*, view::*};
use cubecl::prelude::*;

/// The vectors that a unit copies.
pub const VECTORS_PER_UNIT: usize = 2;

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn concat<F: Float, N: Size>(
    left: &Strided<F, N>,
    right: &Strided<F, N>,
    output: &mut Strided<F, N>,
    items: usize,
    heads: usize,
    #[comptime] vectors: [usize; 2],
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (of_left, of_both) = (comptime![vectors[0]], comptime![vectors[1]]);
    let first = grid_row() * VECTORS_PER_UNIT * CUBE_DIM as usize + UNIT_POS as usize;
    // Through f32, which is exact, so that both loads are in flight before either store.
    let mut values = Array::<Vector<f32, N>>::new(VECTORS_PER_UNIT);
    #[unroll]
    for step in 0..VECTORS_PER_UNIT {
        let item = min(first + step * CUBE_DIM as usize, items - 1);
        let (coord, vector) = (RowCoord::from_row(item / of_both, heads), item % of_both);
        let from_left = left.load(coord, min(vector, of_left - 1));
        let from_right = right.load(coord, max(vector, of_left) - of_left);
        values[step] = select(vector < of_left, from_left, from_right);
    }
    #[unroll]
    for step in 0..VECTORS_PER_UNIT {
        let item = first + step * CUBE_DIM as usize;
        if item < items {
            output.store(RowCoord::from_row(item / of_both, heads), item % of_both, values[step]);
        }
    }
}
