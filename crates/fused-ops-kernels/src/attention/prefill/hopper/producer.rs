//! The producer warpgroup. Each unit looks up one row of a stage, and its plane copies their 32.

use super::{Hopper, ROWS, maps::*, rings::*, schedule::*};
use crate::{
    attention::{paging::Paging, prefill::query_tile::Grouping},
    common::{
        assembly::{global_address, store_shared},
        hopper::{barrier, copy, pipeline::Cursor, tensor_map},
        view::Strided,
    },
    kv_cache::store::StoreView,
};
use cubecl::prelude::*;

/// A plane's rows of a stage.
#[derive(CubeType, CubeTypeMut)]
struct Sources {
    /// The first chunk of this lane's.
    start: usize,
    /// Its row of the store.
    slot: u32,
    /// A bit for each that exists. The others become zeros, as another sequence's slot may hold NaN.
    present: u32,
}

#[cube]
impl Sources {
    /// The whole plane must call.
    fn new(start: usize, slot: u32, exists: bool) -> Sources {
        let mut sources = Sources { start: 0, slot: 0, present: 0 };
        sources.start = start;
        sources.slot = slot;
        sources.present = plane_ballot(exists).extract(0usize);
        sources
    }

    /// As [`copy`](Self::copy), but by boxes of `map` from `column` on, if it may and every row exists.
    #[allow(clippy::too_many_arguments, reason = "either way has its own")]
    fn copy_block(
        &self,
        base: u64,
        map: u64,
        column: u32,
        may_use_map: bool,
        ring: &Ring,
        cursor: &mut Cursor,
        #[comptime] plan: Hopper,
    ) {
        if comptime![plan.box_rows == 0] {
            self.copy(base, ring, cursor, plan);
        } else if may_use_map && self.present == u32::MAX {
            let (rows, panels) =
                (comptime![plan.box_rows], comptime![plan.chunks() / PANEL_CHUNKS]);
            let (full, row_bytes) = (ring.pipeline.full_barrier(&*cursor), PANEL_BYTES / ROWS);
            let first = ring.stage(&*cursor) + plane_broadcast(UNIT_POS, 0u32) * row_bytes as u32;
            #[unroll]
            for run in 0..comptime![32 / rows] {
                let slot = plane_broadcast(self.slot, comptime![(run * rows) as u32]);
                #[unroll]
                for panel in 0..panels {
                    let target = first + (panel * PANEL_BYTES + run * rows * row_bytes) as u32;
                    let corner = tensor_map::corner(column + panel as u32 * 64, slot);
                    let bytes = (rows * row_bytes) as u32;
                    tensor_map::copy_box(target, map, corner, full, bytes, 0u32, false);
                }
            }
            // Each box has arrived in place of a lane.
            if UNIT_POS % 32 >= comptime![(32 / rows * panels) as u32] {
                copy::arrive_after_chunks(full);
            }
            ring.pipeline.advance(cursor);
        } else {
            self.copy(base, ring, cursor, plan);
        }
    }

    /// Fills the ring's next stage, which must be empty.
    fn copy(&self, base: u64, ring: &Ring, cursor: &mut Cursor, #[comptime] plan: Hopper) {
        let (chunks, lane) = (comptime![plan.chunks()], UNIT_POS as usize % 32);
        let (chunk, stage) = (lane % chunks, ring.stage(&*cursor));
        let (base, present) =
            (base + (chunk * CHUNK_BYTES) as u64, self.present >> (lane / chunks) as u32);
        let first_row = UNIT_POS as usize / 32 * 32 + lane / chunks;
        #[unroll]
        for step in 0..chunks {
            let skipped = comptime![step * 32 / chunks];
            let start = plane_shuffle(self.start, (lane / chunks + skipped) as u32);
            // The swizzle repeats every eight rows.
            let place = swizzled(first_row + skipped % 8, chunk)
                + comptime![skipped / 8 * 8 * PANEL_CHUNKS];
            let valid = select((present >> skipped as u32) & 1 == 1, CHUNK_BYTES as u32, 0);
            copy::chunk(
                stage + (place * CHUNK_BYTES) as u32,
                base + start as u64 * CHUNK_BYTES as u64,
                valid,
            );
        }
        copy::arrive_after_chunks(ring.pipeline.full_barrier(&*cursor));
        ring.pipeline.advance(cursor);
    }
}

/// A block's keys go before the values of the one before, which is the order that they are used in. A tile's
/// first block takes no map, so the cube's first need not wait for one.
#[cube]
#[allow(clippy::too_many_arguments, reason = "the kernel's own")]
pub fn produce<F: Float, N: Size, W: Size>(
    queries: &Strided<F, N>,
    keys: &StoreView<F, N, W>,
    values: &StoreView<F, N, W>,
    maps: &Maps,
    queue: &Queue,
    rings: &Rings,
    paging: &Paging,
    grouping: &Grouping,
    #[comptime] plan: Hopper,
) {
    let (mut query_cursor, mut key_cursor, mut value_cursor) =
        (Cursor::start(), Cursor::start(), Cursor::start());
    let (unit, kv_heads) = (UNIT_POS as usize, grouping.kv_heads);
    let (mut progress, mut is_first) = (Progress::start(), true);
    loop {
        let tile = progress.tile(paging, grouping);
        if plane_broadcast(tile.rows as u32, 0u32) == 0 {
            break;
        }
        let mut page = tile.page(paging, tile.start + unit);
        let mut previous = Sources::new(queries.index(tile.coord(unit), 0), 0u32, unit < tile.rows);
        rings.queries.pipeline.wait_empty(&query_cursor);
        previous.copy(global_address(&queries.data), &rings.queries, &mut query_cursor, plan);

        let (blocks, column) =
            (tile.blocks(ROWS), (tile.kv_head * comptime![plan.head_size]) as u32);
        for block in 0..blocks + 1 {
            let key = tile.start + block * ROWS + unit;
            let slot = paging.slot(page, key);
            page = tile.page(paging, key + ROWS);
            let start = (slot.number * kv_heads + tile.kv_head) * comptime![plan.chunks()];
            let sources = Sources::new(start, slot.number as u32, slot.exists);
            if block < blocks {
                rings.keys.pipeline.wait_empty(&key_cursor);
                if UNIT_POS.is_multiple_of(32) {
                    store_shared(rings.mask(&key_cursor, UNIT_POS / 32), sources.present);
                }
                barrier::arrive_in_cluster(rings.keys.pipeline.full_barrier(&key_cursor), 1usize);
                let (base, map) = (keys.address(), maps.address(KEYS, plan));
                sources.copy_block(
                    base,
                    map,
                    column,
                    block > 0,
                    &rings.keys,
                    &mut key_cursor,
                    plan,
                );
            }
            if block > 0 {
                rings.values.pipeline.wait_empty(&value_cursor);
                let (base, map, ring) =
                    (values.address(), maps.address(VALUES, plan), &rings.values);
                previous.copy_block(base, map, column, block > 1, ring, &mut value_cursor, plan);
            }
            if comptime![plan.box_rows > 0] {
                if is_first && block == 0 {
                    maps.publish(rings, plan);
                }
            }
            previous.start = sources.start;
            previous.slot = sources.slot;
            previous.present = sources.present;
        }
        is_first = false;
        if UNIT_POS < 32 {
            rings.schedule.take(queue, &progress);
        }
        progress.advance(&rings.schedule);
    }
    copy::await_chunks();
}
