//! The pipeline's ring buffer of stages in shared memory.

use super::shape::*;
use crate::{
    common::{
        assembly::shared_address,
        blocks::CHUNKS,
        extension::attribute::require_cluster,
        hopper::{
            barrier,
            pipeline::{Cursor, Pipeline},
            tensor_map::MAP_BYTES,
            wgmma::{self, GROUP_ROWS},
        },
    },
    gemm::operand::Chunk,
};
use cubecl::prelude::*;

/// It has all of the cube's shared memory, laid out by [`Hopper::offsets`].
#[derive(CubeType)]
pub struct Ring {
    pub pipeline: Pipeline,
    pub base: u32,
    #[cube(comptime)]
    plan: Hopper,
}

#[cube]
impl Ring {
    /// The whole cluster must call.
    pub fn open(#[comptime] plan: Hopper) -> Ring {
        require_cluster(comptime![plan.launched_cubes()]);
        let chunks = comptime![plan.offsets()[4] / 16];
        // The swizzle repeats every 1,024 bytes.
        let memory = Shared::<[Chunk]>::new_aligned_slice(chunks, 1024usize);
        let base = shared_address::<Chunk>(&memory);
        let pipeline = Pipeline::new(
            base + comptime![plan.offsets()[3] as u32],
            comptime![plan.stages()],
            comptime![plan.arrivals()],
            comptime![plan.readers()],
            comptime![plan.cluster_cubes()],
        );
        if comptime![plan.cluster_cubes() > 1] {
            barrier::sync_cluster();
        } else {
            sync_cube();
        }
        Ring { pipeline, base, plan }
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

    /// Of the stage's tokens that the consumer `plane` takes with its warpgroup, and of its weights.
    pub fn matrix_offsets(&self, cursor: &Cursor, plane: u32) -> (u32, u32) {
        let plan = comptime![self.plan];
        let codes = wgmma::matrix_offset(self.base)
            + cursor.stage * comptime![plan.code_bytes() as u32 / 16];
        let tokens = codes + plane / 4 * comptime![(GROUP_ROWS * CHUNKS) as u32];
        (tokens, codes + comptime![(plan.tokens * CHUNKS) as u32])
    }

    /// Where a producer plane drafts its tensor map.
    pub fn draft(&self, plane: u32) -> u32 {
        self.base + comptime![self.plan.offsets()[0] as u32] + plane * MAP_BYTES as u32
    }

    /// Where a consumer plane stages its outputs.
    pub fn staging(&self, plane: u32) -> u32 {
        let bytes = comptime![(PLANE_TOKENS * self.plan.staged_pitch()) as u32];
        self.base + comptime![self.plan.offsets()[1] as u32] + plane * bytes
    }

    /// The tokens', and then the weights'.
    pub fn scales(&self, cursor: &Cursor) -> u32 {
        let first = self.base + comptime![self.plan.offsets()[2] as u32];
        first + cursor.stage * comptime![self.plan.scale_bytes() as u32]
    }
}
