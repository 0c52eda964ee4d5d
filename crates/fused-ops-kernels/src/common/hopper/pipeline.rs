//! The mbarriers of a ring buffer: for each stage, one that says it is full and one that says it has
//! been read.

use super::barrier;
use cubecl::prelude::*;

/// A stage's two mbarriers.
pub const BARRIER_BYTES: usize = 16;

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Pipeline {
    barriers: u32,
    #[cube(comptime)]
    stages: usize,
    /// In the cluster. Each stage is read by the planes of all.
    #[cube(comptime)]
    cubes: usize,
}

/// A position in the ring.
#[derive(CubeType, CubeTypeMut)]
pub struct Cursor {
    pub stage: u32,
    /// The mbarriers' phase parity, which flips each time the ring wraps.
    phase: u32,
}

#[cube]
impl Cursor {
    pub fn start() -> Cursor {
        Cursor::at(0u32)
    }

    pub fn with_stage(&self, stage: u32) -> Cursor {
        let mut cursor = Cursor::at(stage);
        cursor.phase = self.phase;
        cursor
    }

    pub fn at(stage: u32) -> Cursor {
        let mut cursor = Cursor { stage: 0, phase: 0 };
        cursor.stage = stage;
        cursor
    }
}

#[cube]
impl Pipeline {
    /// A stage is full after `arrivals`, and each cube has `readers` planes. The whole cluster must
    /// call, and then synchronise.
    pub fn new(
        barriers: u32,
        #[comptime] stages: usize,
        #[comptime] arrivals: usize,
        #[comptime] readers: usize,
        #[comptime] cubes: usize,
    ) -> Pipeline {
        let pipeline = Pipeline { barriers, stages, cubes };
        // A plane's lanes would only take turns, so planes share the work.
        if UNIT_POS.is_multiple_of(32) {
            for stage in
                range_stepped(UNIT_POS / 32, comptime![stages as u32].runtime(), CUBE_DIM_X / 32)
            {
                let cursor = Cursor::at(stage);
                barrier::init(pipeline.full_barrier(&cursor), arrivals);
                barrier::init(pipeline.empty_barrier(&cursor), comptime![readers * cubes]);
            }
            barrier::fence_inits();
        }
        pipeline
    }

    /// The mbarrier that the stage's copies complete.
    pub fn full_barrier(&self, cursor: &Cursor) -> u32 {
        self.barriers + cursor.stage * BARRIER_BYTES as u32
    }

    fn empty_barrier(&self, cursor: &Cursor) -> u32 {
        self.full_barrier(cursor) + 8
    }

    pub fn wait_full(&self, cursor: &Cursor) {
        barrier::wait(self.full_barrier(cursor), cursor.phase);
    }

    /// Waits until the stage's previous contents have been read. On a new mbarrier it returns at
    /// once.
    pub fn wait_empty(&self, cursor: &Cursor) {
        barrier::wait(self.empty_barrier(cursor), cursor.phase ^ 1);
    }

    /// Says that this plane has read the stage.
    pub fn release(&self, cursor: &Cursor) {
        barrier::arrive_in_cluster(self.empty_barrier(cursor), comptime![self.cubes]);
    }

    pub fn release_unless_zero(&self, cursor: &Cursor, count: u32) {
        barrier::arrive_unless_zero(self.empty_barrier(cursor), count, comptime![self.cubes]);
    }

    pub fn advance(&self, cursor: &mut Cursor) {
        self.advance_by(cursor, 1usize);
    }

    /// By at most the ring's stages.
    pub fn advance_by(&self, cursor: &mut Cursor, #[comptime] steps: usize) {
        let last = comptime![(self.stages - steps) as u32];
        let wraps = cursor.stage >= last;
        cursor.stage = select(wraps, cursor.stage - last, cursor.stage + steps as u32);
        cursor.phase ^= u32::cast_from(wraps);
    }
}
