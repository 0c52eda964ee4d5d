//! The ring buffers in shared memory. A stage is [`ROWS`] heads, as *panels* of 64 columns.

use super::{CONSUMERS, Hopper, ROWS, schedule::*};
use crate::common::{
    assembly::shared_address,
    hopper::{
        pipeline::{BARRIER_BYTES, Cursor, Pipeline},
        wgmma::GROUP_UNITS,
    },
};
use cubecl::prelude::*;

pub type Chunk = Vector<u32, Const<4>>;

pub const CHUNK_BYTES: usize = 16;
/// In a row of a panel.
pub const PANEL_CHUNKS: usize = 8;
pub const PANEL_BYTES: usize = ROWS * PANEL_CHUNKS * CHUNK_BYTES;
/// A stage of keys has a word from each producer plane, with a bit for each key that exists.
pub const MASK_WORDS: usize = ROWS / 32;
/// A tile's output leaves through its queries' stage, while the next tile's arrive.
const QUERY_STAGES: usize = 2;

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Ring {
    pub pipeline: Pipeline,
    first: u32,
    #[cube(comptime)]
    stage_bytes: usize,
}

#[derive(CubeType)]
pub struct Rings {
    memory: Shared<[Chunk]>,
    pub queries: Ring,
    pub keys: Ring,
    pub values: Ring,
    pub schedule: Schedule,
    /// Of the tensor maps.
    pub drafts: u32,
    masks: u32,
}

/// Where a chunk of a row lies in its stage, in chunks.
#[cube]
pub fn swizzled(row: usize, chunk: usize) -> usize {
    (chunk / PANEL_CHUNKS * ROWS + row) * PANEL_CHUNKS + ((chunk ^ row) % PANEL_CHUNKS)
}

#[cube]
impl Ring {
    pub fn stage(&self, cursor: &Cursor) -> u32 {
        self.first + cursor.stage * comptime![self.stage_bytes as u32]
    }
}

#[cube]
impl Rings {
    /// The whole cube must call.
    pub fn open(#[comptime] plan: Hopper) -> Rings {
        let (stages, stage_bytes) =
            (comptime![256 / plan.head_size], comptime![ROWS * plan.head_size * 2]);
        // Values are held longest, so they get the room that is left.
        let all = comptime![QUERY_STAGES + 2 * stages + 1];
        let bytes = comptime![
            all * (stage_bytes + BARRIER_BYTES)
                + plan.map_bytes()
                + SCHEDULE_BYTES
                + stages * MASK_WORDS * 4
        ];
        // The swizzle repeats every 1,024 bytes.
        let memory =
            Shared::<[Chunk]>::new_aligned_slice(comptime![bytes / CHUNK_BYTES], 1024usize);
        let base = shared_address::<Chunk>(&memory);
        let drafts = base + comptime![(all * stage_bytes) as u32];
        let barriers = drafts + comptime![plan.map_bytes() as u32];
        let queries = ring(base, barriers, 0usize, QUERY_STAGES, stage_bytes, GROUP_UNITS);
        let keys =
            ring(base, barriers, QUERY_STAGES, stages, stage_bytes, GROUP_UNITS + MASK_WORDS);
        let values = ring(
            base,
            barriers,
            comptime![QUERY_STAGES + stages],
            comptime![stages + 1],
            stage_bytes,
            GROUP_UNITS,
        );
        let rest = barriers + comptime![(all * BARRIER_BYTES) as u32];
        let schedule = Schedule::new(rest);
        sync_cube();
        Rings {
            memory,
            queries,
            keys,
            values,
            schedule,
            drafts,
            masks: rest + SCHEDULE_BYTES as u32,
        }
    }

    /// The address of a word of the mask of a stage of keys.
    pub fn mask(&self, cursor: &Cursor, word: u32) -> u32 {
        self.masks + (cursor.stage * MASK_WORDS as u32 + word) * 4
    }

    /// From a stage of the queries.
    pub fn read(&self, cursor: &Cursor, row: usize, chunk: usize) -> Chunk {
        let stage_chunks = comptime![self.queries.stage_bytes / CHUNK_BYTES];
        self.memory[cursor.stage as usize * stage_chunks + swizzled(row, chunk)]
    }
}

/// A ring whose stages come after `before` others.
#[cube]
fn ring(
    base: u32,
    barriers: u32,
    #[comptime] before: usize,
    #[comptime] stages: usize,
    #[comptime] stage_bytes: usize,
    #[comptime] arrivals: usize,
) -> Ring {
    let own = barriers + comptime![(before * BARRIER_BYTES) as u32];
    let pipeline = Pipeline::new(own, stages, arrivals, 4 * CONSUMERS, 1usize);
    Ring { pipeline, first: base + comptime![(before * stage_bytes) as u32], stage_bytes }
}
