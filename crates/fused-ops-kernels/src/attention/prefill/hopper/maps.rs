//! The producer's tensor maps. A copy through one takes a page, where `cp.async` takes 16 bytes a lane, and
//! the consumers need no proxy fence after it.

use super::{Hopper, rings::*};
use crate::common::{
    assembly::output_address,
    hopper::tensor_map::{self, MAP_BYTES, Matrix},
};
use cubecl::prelude::*;

/// Which of a plane's two maps.
pub const KEYS: usize = 0;
pub const VALUES: usize = 1;

#[derive(CubeLaunch, CubeType)]
pub struct Maps {
    /// Room for each cube's.
    words: Box<[u32]>,
    /// Of each store.
    slots: u32,
    columns: u32,
}

/// Of a plane's map, among the cube's.
#[cube]
fn offset(#[comptime] store: usize) -> u32 {
    (UNIT_POS / 32 * 2 + store as u32) * MAP_BYTES as u32
}

#[cube]
impl Maps {
    /// For the stores at these addresses. Each producer plane must call.
    pub fn draft(&self, keys: u64, values: u64, rings: &Rings, #[comptime] plan: Hopper) {
        #[unroll]
        for store in 0..2usize {
            let address = if comptime![store == KEYS] { keys } else { values };
            let (rows, columns) = (self.slots, self.columns);
            let matrix = Matrix { address, rows, columns, row_bytes: 2 * columns as u64 };
            let box_rows = comptime![plan.box_rows as u32].runtime();
            tensor_map::draft(rings.drafts + offset(store), &matrix, box_rows);
        }
    }

    /// After [`draft`](Self::draft).
    pub fn publish(&self, rings: &Rings, #[comptime] plan: Hopper) {
        #[unroll]
        for store in 0..2usize {
            tensor_map::publish(rings.drafts + offset(store), self.address(store, plan));
        }
    }

    pub fn address(&self, #[comptime] store: usize, #[comptime] plan: Hopper) -> u64 {
        let cube = CUBE_POS_X * comptime![plan.map_bytes() as u32];
        output_address(&self.words) + (cube + offset(store)) as u64
    }
}
