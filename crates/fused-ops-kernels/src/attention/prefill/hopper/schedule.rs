//! Which tiles a cube takes. Their lengths differ, so after its first it takes the next that no cube has.

use super::{CONSUMERS, ROWS};
use crate::{
    attention::{
        paging::Paging,
        prefill::query_tile::{Grouping, QueryTile},
        search::Search,
    },
    common::{
        assembly::{load_shared, store_shared},
        dependent_launch::await_earlier_kernels,
        hopper::{
            barrier,
            pipeline::{BARRIER_BYTES, Cursor, Pipeline},
        },
    },
};
use cubecl::prelude::*;

/// The numbers that the first plane may be ahead of the last.
const STAGES: usize = 4;
/// Of shared memory.
pub const SCHEDULE_BYTES: usize = STAGES * (BARRIER_BYTES + size_of::<u32>());

#[derive(CubeLaunch, CubeType)]
pub struct Queue {
    /// The tiles that have been taken, beyond each cube's first.
    taken: Box<[Atomic<u32>]>,
    /// Unless 1, `taken` is not used, and a cube takes evenly spaced tiles.
    is_cleared: u32,
}

#[cube(launch_unchecked, create_dummy_kernel)]
pub fn clear_queue(taken: &mut [u32]) {
    await_earlier_kernels();
    taken[0] = 0;
}

/// The first plane takes each tile's number from the queue, and passes it to the others.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Schedule {
    pipeline: Pipeline,
    numbers: u32,
}

/// A plane's place in the schedule.
#[derive(CubeType)]
pub struct Progress {
    cursor: Cursor,
    search: Search,
    number: u32,
}

#[cube]
impl Schedule {
    /// The whole cube must call, and then synchronise.
    pub fn new(address: u32) -> Schedule {
        let pipeline = Pipeline::new(address, STAGES, 1usize, 4 * (CONSUMERS + 1), 1usize);
        Schedule { pipeline, numbers: address + (STAGES * BARRIER_BYTES) as u32 }
    }

    /// The first plane must call, before [`Progress::advance`].
    pub fn take(&self, queue: &Queue, progress: &Progress) {
        self.pipeline.wait_empty(&progress.cursor);
        if UNIT_POS == 0 {
            let mut earlier = progress.number;
            if queue.is_cleared == 1 {
                earlier = queue.taken[0].fetch_add(1);
            }
            store_shared(self.numbers + progress.cursor.stage * 4, earlier + CUBE_COUNT_X);
        }
        barrier::sync_lanes();
        barrier::arrive_in_cluster(self.pipeline.full_barrier(&progress.cursor), 1usize);
    }
}

#[cube]
impl Progress {
    pub fn start() -> Progress {
        let mut progress = Progress { cursor: Cursor::start(), search: Search::start(), number: 0 };
        progress.number = CUBE_POS_X;
        progress
    }

    /// It has no rows if it is past the last.
    pub fn tile(&mut self, paging: &Paging, grouping: &Grouping) -> QueryTile {
        let (item, heads) = (self.number as usize, grouping.kv_heads);
        let shape = comptime![[ROWS; 2]];
        QueryTile::find(
            paging,
            grouping,
            &mut self.search,
            item / heads,
            item % heads,
            shape,
            32u32,
        )
    }

    pub fn advance(&mut self, schedule: &Schedule) {
        schedule.pipeline.wait_full(&self.cursor);
        let number = load_shared(schedule.numbers + self.cursor.stage * 4);
        self.number = plane_broadcast(u32::reinterpret(number), 0u32);
        barrier::sync_lanes();
        schedule.pipeline.release(&self.cursor);
        schedule.pipeline.advance(&mut self.cursor);
    }
}
