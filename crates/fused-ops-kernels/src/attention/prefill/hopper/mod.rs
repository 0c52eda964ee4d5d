//! The kernel on Hopper's `wgmma`, after FlashAttention-3.
//!
//! It is persistent and warp-specialised. A producer warpgroup gathers queries, keys and values into
//! rings in shared memory, and two consumers have 64 rows each. A consumer scores one block while it
//! adds the values of the one before, and the two take turns on the tensor cores.

mod consumer;
pub mod maps;
mod producer;
mod rings;
pub mod schedule;

use super::query_tile::Grouping;
use crate::{
    attention::{finish::Finish, paging::Paging, score::Scoring},
    common::{
        Half,
        dependent_launch::await_earlier_kernels,
        hopper::{
            barrier::set_registers,
            tensor_map::MAP_BYTES,
            wgmma::{GROUP_ROWS, GROUP_UNITS},
        },
        view::Strided,
    },
    kv_cache::store::StoreView,
};
use cubecl::prelude::*;
use maps::Maps;
use rings::Rings;
use schedule::Queue;

const CONSUMERS: usize = 2;
/// In a tile of queries, and in a block of keys or values.
pub const ROWS: usize = CONSUMERS * GROUP_ROWS;
/// Of a producer unit and of a consumer unit. Together they are what the cube starts with.
const REGISTERS: [usize; 2] = [56, 224];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hopper {
    /// 64 or 128.
    pub head_size: usize,
    pub half: Half,
    /// The adjacent slots that one copy through a tensor map takes, or 0 for no such copies. A launch sets it.
    pub box_rows: usize,
}

impl Hopper {
    pub fn units(self) -> usize {
        (CONSUMERS + 1) * GROUP_UNITS
    }

    /// For runs of so many adjacent slots. A box is whole periods of the swizzle, within a producer plane's keys.
    pub fn with_boxes(self, run: usize) -> Self {
        let rows = 1 << run.trailing_zeros().min(5);
        Self { box_rows: if rows >= 8 { rows } else { 0 }, ..self }
    }

    /// A cube's tensor maps: each producer plane has one for the keys and one for the values.
    pub fn map_bytes(self) -> usize {
        if self.box_rows > 0 { 2 * GROUP_UNITS / 32 * MAP_BYTES } else { 0 }
    }

    /// The 16-byte chunks of a head.
    fn chunks(self) -> usize {
        self.head_size / 8
    }
}

/// `N` is 8, and the cache holds `F`.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn prefill_hopper<F: Float, N: Size, W: Size>(
    queries: &Strided<F, N>,
    output: &mut Strided<F, N>,
    keys: &StoreView<F, N, W>,
    values: &StoreView<F, N, W>,
    maps: &Maps,
    queue: &Queue,
    finish: &mut Finish,
    paging: &Paging,
    scoring: &Scoring,
    grouping: &Grouping,
    #[comptime] plan: Hopper,
    #[define(F)] _dtype: ElemType,
) {
    // The broadcast tells the assembler that this is uniform over a plane.
    let (plane, rings) = (plane_broadcast(UNIT_POS / 32, 0u32), Rings::open(plan));
    if comptime![plan.box_rows > 0] {
        if plane < 4 {
            maps.draft(keys.address(), values.address(), &rings, plan);
        }
    }
    await_earlier_kernels();
    if plane < 4 {
        set_registers("dec", comptime![REGISTERS[0]]);
        producer::produce::<F, N, W>(
            queries, keys, values, maps, queue, &rings, paging, grouping, plan,
        );
    } else {
        set_registers("inc", comptime![REGISTERS[1]]);
        consumer::consume::<F, N>(
            output,
            finish,
            &rings,
            paging,
            scoring,
            grouping,
            plane - 4,
            plan,
        );
    }
}
