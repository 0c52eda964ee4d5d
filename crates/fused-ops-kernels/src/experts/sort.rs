//! Deals the choices into tiles of one expert each, as vLLM's `moe_align_block_size` does.
//!
//! Each expert has a cube, which reads every id. Its first tile follows from how many choices come
//! before its own, so no cube waits for another, and a few tiles stay empty.

use crate::{
    common::{
        CubeShape, Hardware, Refusal, TensorView,
        dependent_launch::await_earlier_kernels,
        dry_run::launch_or_collect,
        reduce::{Reducer, group_prefix_sum},
        view::whole_buffer,
    },
    gemm::{GroupedPlan, TileTable, groups::NONE},
};
use cubecl::prelude::*;

/// The most choices of a call, which keeps a unit's loops within lavapipe's cap on iterations.
pub const MAX_SORTED: usize = 1 << 22;

/// `ids` is `[tokens, 1, choices]` in i32. One that is out of range is in no tile.
pub fn sort(
    client: &Client,
    ids: &TensorView,
    experts: usize,
    plan: GroupedPlan,
) -> Result<TileTable, Refusal> {
    let (hardware, height, rows) = (Hardware::of(client), plan.height(), ids.rows() * ids.width());
    assert!(ids.dtype.size() == size_of::<i32>() && rows <= MAX_SORTED, "ids that do not fit");
    let tiles = rows / height + experts.min(rows);
    let words = client.empty(tiles * (height + 1) * size_of::<u32>());
    let cube = hardware.cube_shape_near(if rows > 4096 { 1024 } else { 128 });
    let addresses = hardware.addresses(ids.elements())?;
    // SAFETY: `TensorView` vouches for the ids. An expert's tiles end where the next one's start, and the
    // last one's with the table.
    unsafe {
        launch_or_collect!(sort_choices(
            client,
            CubeCount::new_1d(experts as u32),
            cube.dim(),
            addresses,
            IdsLaunch::new(ids.matrix_buffer(), ids.row_stride(), rows, ids.width()),
            whole_buffer(&words, size_of::<u32>()),
            tiles,
            height,
            cube,
        ));
    }
    Ok(TileTable { words, tiles, sizes: [experts, rows, height] })
}

/// Each choice's expert.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Ids {
    values: Box<[i32]>,
    token_stride: usize,
    pub rows: usize,
    #[cube(comptime)]
    pub choices: usize,
}

#[cube]
impl Ids {
    /// A negative id becomes too large.
    pub fn at(&self, row: usize) -> u32 {
        u32::reinterpret(self.values[row / self.choices * self.token_stride + row % self.choices])
    }
}

/// An expert with any choices moves the next one's on by at least as many tiles as they fill.
#[cube]
fn first_tile(expert: usize, earlier: usize, height: usize) -> usize {
    earlier / height + min(expert, earlier)
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
fn sort_choices(
    ids: &Ids,
    table: &mut [u32],
    tiles: usize,
    height: usize,
    #[comptime] cube: CubeShape,
) {
    await_earlier_kernels();
    let (expert, unit) = (CUBE_POS_X, UNIT_POS as usize);
    let (units, mut lower, mut own) = (comptime![cube.units as usize].runtime(), 0u32, 0u32);
    for row in range_stepped(unit, ids.rows, units) {
        let id = ids.at(row);
        lower += u32::cast_from(id < expert);
        own += u32::cast_from(id == expert);
    }
    let earlier = Reducer::<u32>::new(cube).sum(lower) as usize;
    let (before, count) = prefix_sum(own, cube);
    let first = first_tile(expert as usize, earlier, height);
    let next = first_tile(expert as usize + 1, earlier + count, height);
    let end = select(expert + 1 == CUBE_COUNT_X, tiles, next);

    let filled = count.div_ceil(height);
    for tile in range_stepped(first + unit, end, units) {
        table[tile * (height + 1)] = select(tile - first < filled, expert, NONE);
    }
    let start = first * (height + 1) + 1;
    for place in range_stepped(count + unit, filled * height, units) {
        table[start + place + place / height] = NONE;
    }
    if own > 0 {
        let mut place = before;
        for row in range_stepped(unit, ids.rows, units) {
            if ids.at(row) == expert {
                table[start + place + place / height] = row as u32;
                place += 1;
            }
        }
    }
}

/// The sum over the cube's earlier units, and over all. The whole cube must call.
#[cube]
fn prefix_sum(value: u32, #[comptime] cube: CubeShape) -> (usize, usize) {
    let (lanes, planes) = (comptime![cube.lanes], comptime![cube.planes() as usize]);
    let (plane, mut totals) = ((UNIT_POS / lanes) as usize, Shared::<[u32]>::new_slice(planes));
    let (within, of_plane) = group_prefix_sum(value, lanes);
    if UNIT_POS.is_multiple_of(lanes) {
        totals[plane] = of_plane;
    }
    sync_cube();
    let mut before = within;
    let mut all = 0u32;
    for other in 0..planes {
        before += select(other < plane, totals[other], 0);
        all += totals[other];
    }
    (before as usize, all as usize)
}
