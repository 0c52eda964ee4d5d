//! Deals the choices into tiles of one expert each, as vLLM's `moe_align_block_size` does.
//!
//! Each expert has a cube, which reads every id. It counts the choices of the experts before its own, and so
//! finds its first tile without waiting for another cube.

use super::MAX_EXPERTS;
use crate::{
    common::{
        CubeShape, Hardware, Refusal, TensorView,
        assembly::add_shared,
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
/// The ids that a unit loads at once.
const BATCH: usize = 8;

/// `ids` is `[tokens, 1, choices]` in i32. One that is out of range is in no tile.
pub fn sort(
    client: &Client,
    ids: &TensorView,
    experts: usize,
    plan: GroupedPlan,
) -> Result<TileTable, Refusal> {
    let (hardware, height, rows) = (Hardware::of(client), plan.height(), ids.rows() * ids.width());
    assert!(
        ids.dtype.size() == size_of::<i32>() && rows <= MAX_SORTED && experts <= MAX_EXPERTS,
        "ids that do not fit"
    );
    let sizes = [experts, rows, height];
    // One token's choices share no expert, so they need no launch.
    if ids.rows() == 1 {
        return Ok(TileTable {
            words: ids.matrix_handle().clone(),
            tiles: rows,
            is_sorted: false,
            sizes,
        });
    }
    let tiles = (rows + experts.min(rows) * (height - 1)) / height;
    let words = client.empty(tiles * (height + 1) * size_of::<u32>());
    let cube = hardware.cube_shape_near(if rows > 512 { 1024 } else { 128 });
    let addresses = hardware.addresses(ids.elements())?;
    // SAFETY: `TensorView` vouches for the ids. An expert's tiles have fewer than `height` empty places, so
    // the table holds them all.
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
    Ok(TileTable { words, tiles, is_sorted: true, sizes })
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

    /// From `first` on, `step` apart. Those past the last row are out of range.
    fn batch(&self, first: usize, step: usize) -> Array<u32> {
        let mut ids = Array::<u32>::new(BATCH);
        #[unroll]
        for index in 0..BATCH {
            let row = first + index * step;
            ids[index] = select(row < self.rows, self.at(min(row, self.rows - 1)), NONE);
        }
        ids
    }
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
    let units = comptime![cube.units as usize].runtime();
    let counts = Shared::<[Atomic<u32>]>::new_slice(MAX_EXPERTS);
    for earlier in range_stepped(unit, expert as usize, units) {
        counts[earlier].store(0);
    }
    sync_cube();
    let mut own = 0u32;
    for row in range_stepped(unit, ids.rows, BATCH * units) {
        let batch = ids.batch(row, units);
        #[unroll]
        for index in 0..BATCH {
            own += u32::cast_from(batch[index] == expert);
            if batch[index] < expert {
                add_shared(&counts, batch[index], 1u32);
            }
        }
    }
    let (before, count) = prefix_sum(own, cube);
    let mut earlier_tiles = 0u32;
    for earlier in range_stepped(unit, expert as usize, units) {
        earlier_tiles += counts[earlier].load().div_ceil(height as u32);
    }
    let (first, filled) =
        (Reducer::<u32>::new(cube).sum(earlier_tiles) as usize, count.div_ceil(height));

    let end = select(expert + 1 == CUBE_COUNT_X, tiles, first + filled);
    for tile in range_stepped(first + unit, end, units) {
        table[tile * (height + 1)] = select(tile - first < filled, expert, NONE);
    }
    let start = first * (height + 1) + 1;
    for place in range_stepped(count + unit, filled * height, units) {
        table[start + place + place / height] = NONE;
    }
    if own > 0 {
        let mut place = before;
        for row in range_stepped(unit, ids.rows, BATCH * units) {
            let batch = ids.batch(row, units);
            #[unroll]
            for index in 0..BATCH {
                if batch[index] == expert {
                    table[start + place + place / height] = (row + index * units) as u32;
                    place += 1;
                }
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
