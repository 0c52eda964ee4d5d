//! Shared memory: the queries, a ring of blocks of keys, and one block's weights. Queries and keys lie
//! as *panels* of 64 columns.

use super::{HEAD_SIZE, HEADS, KEYS, own_head};
use crate::{
    attention::rows::Chunk,
    common::{
        assembly::shared_address,
        hopper::{
            pipeline::{BARRIER_BYTES, Cursor, Pipeline},
            wgmma::GROUP_UNITS,
        },
    },
};
use cubecl::prelude::*;

pub const CHUNK_BYTES: usize = 16;
/// In a row of a panel.
pub const ROW_BYTES: usize = 128;
pub const PANELS: usize = HEAD_SIZE * 2 / ROW_BYTES;
/// The keys of one instruction that adds values, or the columns of one that scores.
pub const DEPTH: usize = 16;
/// In a warpgroup.
pub const PLANES: usize = GROUP_UNITS / 32;

/// Of a block, for each of the producer's planes.
pub const PLANE_KEYS: usize = KEYS / PLANES;

const KEY_STAGES: usize = 2;
const KEY_BYTES: usize = PANELS * KEYS * ROW_BYTES;
const WEIGHT_STAGES: usize = 1;
/// Each unit's fragments, and then each head's factor.
const FRAGMENT_BYTES: usize = HEADS * KEYS * 2;
const WEIGHT_BYTES: usize = FRAGMENT_BYTES + HEADS * size_of::<f32>();

const KEYS_AT: usize = PANELS * HEADS * ROW_BYTES;
const WEIGHTS_AT: usize = KEYS_AT + KEY_STAGES * KEY_BYTES;
const MASKS_AT: usize = WEIGHTS_AT + WEIGHT_STAGES * WEIGHT_BYTES;
const BARRIERS_AT: usize = MASKS_AT + KEY_STAGES * PLANES * size_of::<u32>();
const BYTES: usize = BARRIERS_AT + (KEY_STAGES + WEIGHT_STAGES) * BARRIER_BYTES;

#[derive(CubeType)]
pub struct Stages {
    /// The queries arrive with the first block.
    pub keys: Pipeline,
    pub weights: Pipeline,
    pub queries: u32,
}

#[cube]
impl Stages {
    /// The whole cube must call.
    pub fn open() -> Stages {
        // The swizzle repeats every 1,024 bytes.
        let memory = Shared::<[Chunk]>::new_aligned_slice(BYTES / CHUNK_BYTES, 1024usize);
        let queries = shared_address::<Chunk>(&memory);
        let barriers = queries + BARRIERS_AT as u32;
        // The scorer has done with a block before the others get its weights, so only they release it.
        let keys = Pipeline::new(barriers, KEY_STAGES, GROUP_UNITS + PLANES, 2 * PLANES, 1usize);
        let later = barriers + (KEY_STAGES * BARRIER_BYTES) as u32;
        let weights = Pipeline::new(later, WEIGHT_STAGES, PLANES, 2 * PLANES, 1usize);
        sync_cube();
        Stages { keys, weights, queries }
    }

    pub fn block(&self, cursor: &Cursor) -> u32 {
        self.queries + KEYS_AT as u32 + cursor.stage * KEY_BYTES as u32
    }

    /// Of a word from a producer plane, with a bit for each of its keys that exists.
    pub fn mask(&self, cursor: &Cursor, plane: u32) -> u32 {
        self.queries + MASKS_AT as u32 + (cursor.stage * PLANES as u32 + plane) * 4
    }

    /// Of this lane's weights for one instruction. The scorer's lanes and the others' have the same rows.
    pub fn fragment(&self, cursor: &Cursor, #[comptime] step: usize) -> u32 {
        let chunk = (step * GROUP_UNITS) as u32 + UNIT_POS % GROUP_UNITS as u32;
        self.weight_stage(cursor) + chunk * CHUNK_BYTES as u32
    }

    /// Of what the sums so far of this lane's `row` are multiplied by.
    pub fn factor(&self, cursor: &Cursor, #[comptime] row: usize) -> u32 {
        self.weight_stage(cursor) + (FRAGMENT_BYTES + (own_head() + row * 8) * 4) as u32
    }

    fn weight_stage(&self, cursor: &Cursor) -> u32 {
        self.queries + WEIGHTS_AT as u32 + cursor.stage * WEIGHT_BYTES as u32
    }
}
