//! The pipeline's ring buffer of stages in shared memory, each with a full and an empty mbarrier.

use super::shape::*;
use crate::{
    common::{
        assembly::shared_address,
        extension::cluster::require_cluster,
        hopper::{barrier, wgmma},
    },
    gemm::operand::Chunk,
};
use cubecl::prelude::*;

/// Each issues one of the copies that fill a stage.
pub const PRODUCER_PLANES: usize = 4;

/// Shared memory holds all stages' codes, then their scales, then their barriers.
#[derive(CubeType)]
pub struct Ring {
    base: u32,
    #[cube(comptime)]
    plan: Hopper,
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
        Cursor { stage: 0, phase: 0 }
    }
}

#[cube]
impl Ring {
    /// The whole cluster must call.
    pub fn open(#[comptime] plan: Hopper) -> Ring {
        require_cluster(comptime![plan.cluster_cubes()]);
        let chunks = comptime![plan.stages() * plan.stage_bytes() / 16];
        // The swizzle repeats every 1,024 bytes.
        let memory = Shared::<[Chunk]>::new_aligned_slice(chunks, 1024usize);
        let ring = Ring { base: shared_address::<Chunk>(&memory), plan };
        if UNIT_POS < comptime![plan.stages() as u32] {
            let cursor = Cursor { stage: UNIT_POS, phase: 0 };
            let readers = comptime![4 * plan.groups * plan.cluster_cubes()];
            barrier::init(ring.full_barrier(&cursor), PRODUCER_PLANES);
            barrier::init(ring.empty_barrier(&cursor), readers);
        }
        if comptime![plan.cluster_cubes() > 1] {
            barrier::sync_cluster();
        } else {
            sync_cube();
        }
        ring
    }

    /// A cube must outlive the others' arrivals at its barriers. The whole cluster must call.
    pub fn close(&self) {
        if comptime![self.plan.cluster_cubes() > 1] {
            barrier::sync_cluster();
        }
    }

    pub fn codes(&self, cursor: &Cursor) -> u32 {
        self.base + cursor.stage * comptime![self.plan.code_bytes() as u32]
    }

    /// Of the stage's codes.
    pub fn matrix_offset(&self, cursor: &Cursor) -> u32 {
        wgmma::matrix_offset(self.base)
            + cursor.stage * comptime![self.plan.code_bytes() as u32 / 16]
    }

    pub fn scales(&self, cursor: &Cursor) -> u32 {
        let plan = comptime![self.plan];
        let first = self.base + comptime![(plan.stages() * plan.code_bytes()) as u32];
        first + cursor.stage * comptime![plan.scale_bytes() as u32]
    }

    /// The mbarrier that the stage's copies complete.
    pub fn full_barrier(&self, cursor: &Cursor) -> u32 {
        let plan = comptime![self.plan];
        let before = comptime![(plan.stages() * (plan.stage_bytes() - BARRIER_BYTES)) as u32];
        self.base + before + cursor.stage * BARRIER_BYTES as u32
    }

    /// The mbarrier that each consumer plane of the cluster arrives at once it has read the stage.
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

    pub fn release(&self, cursor: &Cursor) {
        barrier::arrive_in_cluster(
            self.empty_barrier(cursor),
            comptime![self.plan.cluster_cubes()],
        );
    }

    pub fn advance(&self, cursor: &mut Cursor) {
        let wraps = cursor.stage == comptime![self.plan.stages() as u32 - 1];
        cursor.stage = select(wraps, 0, cursor.stage + 1);
        cursor.phase ^= u32::cast_from(wraps);
    }
}
