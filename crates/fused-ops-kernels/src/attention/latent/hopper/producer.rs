//! The producer. Eight lanes copy a row, a panel at a time.

use super::{HEADS, KEYS, stages::*};
use crate::{
    attention::{indexing::Task, kv_range::KvRange, paging::Paging},
    common::{
        assembly::{global_address, store_shared},
        hopper::{barrier, copy, pipeline::Cursor},
        view::Strided,
    },
    kv_cache::store::StoreView,
};
use cubecl::prelude::*;

const ROW_LANES: usize = ROW_BYTES / CHUNK_BYTES;
/// The rows that a plane copies at once.
const STEP_ROWS: usize = 32 / ROW_LANES;

/// The range must not be empty.
#[cube]
pub fn produce<F: Float, N: Size, W: Size>(
    queries: &Strided<F, N>,
    store: &StoreView<F, N, W>,
    stages: &Stages,
    paging: &Paging,
    task: &Task,
    kv_range: &KvRange,
    heads: usize,
) {
    let (plane, lane) = (UNIT_POS as usize / 32, UNIT_POS as usize % 32);
    let own = plane * PLANE_KEYS + lane % PLANE_KEYS;
    let mut page = kv_range.page(paging, kv_range.start + own);
    for head in range_stepped(UNIT_POS as usize / ROW_LANES, HEADS, PLANES * STEP_ROWS) {
        let start = queries.index(task.coord(min(head, heads - 1)), 0);
        copy_row(stages.queries, head, global_address(&queries.data), start, head < heads, HEADS);
    }

    let mut cursor = Cursor::start();
    for first in range_stepped(kv_range.start, kv_range.end, KEYS.runtime()) {
        let token = kv_range.token(paging, first + own, page);
        page = kv_range.page(paging, first + KEYS + own);
        let (present, full) =
            (plane_ballot(token.exists).extract(0usize), stages.keys.full_barrier(&cursor));
        stages.keys.wait_empty(&cursor);
        #[unroll]
        for step in 0..PLANE_KEYS / STEP_ROWS {
            let key = step * STEP_ROWS + lane / ROW_LANES;
            let (start, exists) =
                (plane_shuffle(token.start, key as u32), (present >> key as u32) & 1 == 1);
            let row = plane * PLANE_KEYS + key;
            copy_row(stages.block(&cursor), row, store.address(), start, exists, KEYS);
        }
        copy::arrive_after_chunks(full);
        if lane == 0 {
            store_shared(stages.mask(&cursor, plane as u32), present);
        }
        barrier::arrive_in_cluster(full, 1usize);
        stages.keys.advance(&mut cursor);
    }
    copy::await_chunks();
}

/// To panels of `rows`, from the chunk `start` of the buffer at `source`. A row that does not exist becomes
/// zeros, as another sequence's slot may hold NaN.
#[cube]
fn copy_row(
    panels: u32,
    row: usize,
    source: u64,
    start: usize,
    exists: bool,
    #[comptime] rows: usize,
) {
    let chunk = UNIT_POS as usize % ROW_LANES;
    let target = panels + (row * ROW_BYTES + (chunk ^ (row % ROW_LANES)) * CHUNK_BYTES) as u32;
    let source = source + (start + chunk) as u64 * CHUNK_BYTES as u64;
    #[unroll]
    for panel in 0..PANELS {
        copy::chunk_of_row(
            target + comptime![(panel * rows * ROW_BYTES) as u32],
            source + comptime![(panel * ROW_BYTES) as u64],
            select(exists, CHUNK_BYTES as u32, 0),
        );
    }
}
