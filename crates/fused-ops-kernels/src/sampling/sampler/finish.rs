//! Ends a step in a launch of its own, for when earlier launches need the slots unchanged.

use crate::common::dependent_launch::await_earlier_kernels;
use crate::{
    common::grid::grid_row,
    sampling::selection::{
        batch::*,
        finish::{Draws, finish_row},
    },
};
use cubecl::prelude::*;

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn finish_step<F: Float, N: Size>(
    batch: &mut Batch<F, N>,
    draws: &mut Draws,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let index = grid_row();
    if index >= batch.rows {
        terminate!();
    }
    let row = batch.row(index);
    let result = batch.result(&row);
    finish_row::<F, N>(batch, &row, &result, draws);
}
