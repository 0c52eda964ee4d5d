//! The kernel on Hopper's `wgmma`, whose rows are 64 heads.
//!
//! Its four warpgroups form a pipeline over blocks of keys. The producer gathers a block, the scorer turns it
//! into weights, and two more each add half its values' columns. So the tensor cores add one block's values during
//! the next one's softmax.

mod producer;
mod scorer;
mod stages;
mod values;

use super::{VALUE_SIZE, open_task};
use crate::{
    attention::{
        merge::Partials,
        paging::Paging,
        rows::{CHUNK, QUAD},
        score::Scoring,
        split::Splitting,
    },
    common::{
        Half, Hardware,
        dependent_launch::await_earlier_kernels,
        hopper::{
            barrier::set_registers,
            wgmma::{GROUP_ROWS, GROUP_UNITS},
        },
        view::Strided,
    },
    kv_cache::store::StoreView,
};
use cubecl::prelude::*;
use stages::Stages;

/// Of a cube.
pub const HEADS: usize = GROUP_ROWS;
pub const UNITS: usize = 4 * GROUP_UNITS;
const HEAD_SIZE: usize = VALUE_SIZE + 64;
/// In a block. With fewer, scoring would be bound by reading the queries from shared memory.
const KEYS: usize = 64;
/// Of a unit of the producer, of the scorer and of the others. Together they are what the cube starts with.
const REGISTERS: [usize; 3] = [56, 104, 176];

/// Whether it can take such heads, over a cache that holds the queries' dtype.
pub fn fits(hardware: &Hardware, sizes: [usize; 2]) -> bool {
    hardware.tensor_cores.wgmma && sizes == [HEAD_SIZE, VALUE_SIZE]
}

/// `N` is 8.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn attend_latent_hopper<F: Float, N: Size, W: Size>(
    queries: &Strided<F, N>,
    output: &mut Strided<F, Const<QUAD>>,
    store: &StoreView<F, N, W>,
    partials: &mut Partials<Const<QUAD>>,
    paging: &Paging,
    scoring: &Scoring,
    splitting: &Splitting,
    #[comptime] half: Half,
    #[define(F)] _dtype: ElemType,
) {
    // The broadcast tells the assembler that this is uniform over a plane.
    let (group, stages) = (plane_broadcast(UNIT_POS / GROUP_UNITS as u32, 0u32), Stages::open());
    paging.prefetch();
    await_earlier_kernels();
    let (task, kv_range) =
        open_task::<Const<QUAD>>(partials, paging, splitting, HEADS, HEAD_SIZE / CHUNK, 32u32);
    let keys = kv_range.end - min(kv_range.start, kv_range.end);
    let (blocks, heads) = (keys.div_ceil(KEYS), partials.heads() - task.first.head);
    if group == 0 {
        set_registers("dec", comptime![REGISTERS[0]]);
        if blocks > 0 {
            producer::produce::<F, N, W>(queries, store, &stages, paging, &task, &kv_range, heads);
        }
    } else if group == 1 {
        set_registers("dec", comptime![REGISTERS[1]]);
        scorer::score::<F>(partials, &stages, scoring, &task, blocks, heads, half);
    } else {
        set_registers("inc", comptime![REGISTERS[2]]);
        values::sum::<F>(output, partials, &stages, &task, blocks, heads, group - 2, half);
    }
}

/// The first of a lane's two heads, which are eight apart, in any warpgroup but the producer.
#[cube]
fn own_head() -> usize {
    (UNIT_POS % GROUP_UNITS as u32 / 32 * 16 + UNIT_POS % 32 / 4) as usize
}
