//! A tile's sizes, and its layout in shared memory.

use crate::common::{
    blocks::{BLOCK, CHUNK, SCALE_ROWS},
    hopper::{
        pipeline::BARRIER_BYTES,
        tensor_map::MAP_BYTES,
        wgmma::{GROUP_ROWS, GROUP_UNITS},
    },
};

/// The tokens of a consumer plane.
pub const PLANE_TOKENS: usize = 16;
pub const PRODUCER_PLANES: usize = 4;
/// The most outputs whose FP8 products a consumer has the registers for, beside its sums.
const PASS_OUTPUTS: usize = 128;
/// What a cube may have on any Hopper chip.
const SHARED_BYTES: usize = 227 << 10;
/// For the stages of a decode step's tile. That keeps memory busy, and leaves room for the next kernel to start.
const SHORT_RING_BYTES: usize = 150 << 10;

/// How stages are filled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Feed {
    /// FP8, by bulk copies of its blocks and scales.
    Blocks,
    /// Plain rows, 16 bytes a lane. It starts soonest, but cannot multicast.
    Chunks,
    /// Plain rows, through tensor maps.
    Boxes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hopper {
    /// Whole warpgroups, or else a smaller multiple of 8, which makes the tile [transposed](Self::is_transposed).
    pub tokens: usize,
    /// A multiple of 16. It is one of 32 if it is over 128, or if the plan gathers.
    pub outputs: usize,
    /// The cubes of a cluster along the tokens, and along the outputs.
    pub cluster: [usize; 2],
    pub feed: Feed,
    /// The outputs that pass through shared memory at once, to be stored while the next tile is
    /// summed. With 0, lanes store their own.
    pub staged: usize,
    /// Split-K: two cubes each sum half the inputs of one tile, and each stores a warpgroup's tokens. It
    /// needs [`Feed::Boxes`], two warpgroups and no other cluster.
    pub splits: bool,
    /// For a grouped GEMM, which has no cluster. Its tokens arrive 16 bytes a lane, whatever the feed.
    pub gathers: bool,
    /// The first half of the tile's weights are gates, and the second their up projections. A launch sets it.
    pub is_gated: bool,
    /// The gated tile is one block of FP8 activations. A launch sets it too.
    pub quantizes: bool,
}

impl Hopper {
    /// The consumer warpgroups.
    pub fn groups(self) -> usize {
        match self.is_transposed() {
            // One narrow block is too little work to hide the instructions' latency.
            true if self.slices() == 1 => 4,
            true => 2,
            false => self.tokens / GROUP_ROWS,
        }
    }

    /// Whether the weights are the instruction's left operand. The consumers then take turns at the stages.
    pub fn is_transposed(self) -> bool {
        self.tokens < GROUP_ROWS
    }

    /// For a launch on so many `tokens`. A transposed tile needs no more than those, and has the same sums with fewer.
    pub fn shortened(self, tokens: usize) -> Self {
        let most =
            if self.is_transposed() { tokens.next_power_of_two().max(8) } else { self.tokens };
        Self { tokens: self.tokens.min(most), ..self }
    }

    /// The consumer planes that read each stage.
    pub(super) fn readers(self) -> usize {
        self.tokens.max(GROUP_ROWS) / PLANE_TOKENS
    }

    /// The instructions that cover a transposed tile's outputs. The last may read past them, into sums that are
    /// not stored.
    pub(super) fn slices(self) -> usize {
        self.outputs.div_ceil(GROUP_ROWS)
    }

    /// The lanes that copy the tokens' scales, four at a time.
    pub(super) fn scale_lanes(self) -> usize {
        (self.tokens / 4).min(32)
    }

    pub fn units(self) -> usize {
        (self.groups() + 1) * GROUP_UNITS
    }

    pub fn cluster_cubes(self) -> usize {
        self.cluster[0] * self.cluster[1]
    }

    /// The cubes that share a tile of the grid, which are launched as a cluster.
    pub fn launched_cubes(self) -> usize {
        if self.splits { 2 } else { self.cluster_cubes() }
    }

    /// A cube's tensor maps.
    pub fn map_bytes(self) -> usize {
        if self.feed == Feed::Boxes { 2 * MAP_BYTES } else { 0 }
    }

    /// The columns of the output that a tile gives.
    pub fn stored(self) -> usize {
        self.outputs / (1 + usize::from(self.is_gated))
    }

    /// The copies by which a cube fetches its part of a block of weights. None spans both halves of a gated
    /// tile.
    pub(super) fn weight_copies(self) -> usize {
        if self.gathers || (self.is_gated && self.cluster[0] == 1) { 2 } else { 1 }
    }

    /// The outputs of one FP8 instruction.
    pub(super) fn pass_outputs(self) -> usize {
        self.outputs / self.outputs.div_ceil(PASS_OUTPUTS)
    }

    /// The FP8 blocks that are multiplied at once. One narrow block is too little work to hide the
    /// instructions' latency.
    pub(super) fn depth(self) -> usize {
        if self.groups() == 1 { (PASS_OUTPUTS / self.outputs).max(1) } else { 1 }
    }

    /// The outputs that share a scale in every tile.
    pub(super) fn scale_columns(self) -> usize {
        let is_whole = (self.stored() | self.pass_outputs()).is_multiple_of(SCALE_ROWS);
        if is_whole { SCALE_ROWS } else { SCALE_ROWS / 2 }
    }

    pub(super) fn weight_scales(self) -> usize {
        self.outputs / self.scale_columns()
    }

    /// What completes a stage's full barrier.
    pub(super) fn arrivals(self) -> usize {
        match (self.feed, self.gathers) {
            (Feed::Chunks, true) => GROUP_UNITS,
            (_, true) => GROUP_UNITS + self.weight_copies(),
            (Feed::Blocks, false) => {
                1 + self.scale_lanes() + self.weight_copies() + self.weight_scales()
            }
            (Feed::Chunks, false) => 32,
            (Feed::Boxes, false) => 1 + self.weight_copies(),
        }
    }

    /// A stage's codes: the tokens', then the weights'.
    pub(super) fn code_bytes(self) -> usize {
        (self.tokens + self.outputs) * BLOCK
    }

    /// A stage's scales: the tokens', then the weights'.
    pub(super) fn scale_bytes(self) -> usize {
        let scales = if self.feed == Feed::Blocks { self.tokens + self.weight_scales() } else { 0 };
        (scales * size_of::<f32>()).next_multiple_of(CHUNK)
    }

    /// A token's staged outputs, with padding that avoids bank conflicts.
    pub(super) fn staged_pitch(self) -> usize {
        match (self.is_transposed(), self.staged) {
            (true, _) => self.outputs * size_of::<f32>() + CHUNK,
            (false, 0) => 0,
            (false, staged) => 2 * staged + CHUNK,
        }
    }

    /// Each consumer of a transposed tile stages all its tokens. This follows the last stage, so it also has room for
    /// what the last slice reads past that.
    fn staging_bytes(self) -> usize {
        let overread =
            if self.is_transposed() { self.slices() * GROUP_ROWS - self.outputs } else { 0 };
        (self.tokens.min(GROUP_ROWS) * self.groups() * self.staged_pitch()).max(overread * BLOCK)
    }

    pub(super) fn stages(self) -> usize {
        let rest = self.map_bytes() + self.staging_bytes();
        let stage = self.code_bytes() + self.scale_bytes() + BARRIER_BYTES;
        let is_short = self.tokens <= GROUP_ROWS && !self.gathers;
        let room = if is_short { SHORT_RING_BYTES } else { SHARED_BYTES };
        let most = room.min(SHARED_BYTES - rest) / stage;
        // Parity tells only neighbouring phases apart, so those who take turns must each keep to their own stages.
        let turns = match self.feed {
            _ if !self.is_transposed() => 1,
            Feed::Chunks => PRODUCER_PLANES,
            _ => self.groups(),
        };
        most / turns * turns
    }

    /// Where these start, after all stages' codes: the drafts of tensor maps, the staged outputs, the
    /// scales and the barriers. The last is the end.
    pub(super) fn offsets(self) -> [usize; 5] {
        let stages = self.stages();
        let mut end = 0;
        [
            stages * self.code_bytes(),
            self.map_bytes(),
            self.staging_bytes(),
            stages * self.scale_bytes(),
            stages * BARRIER_BYTES,
        ]
        .map(|bytes| {
            end += bytes;
            end
        })
    }

    /// The registers of a producer unit and of a consumer unit, if an even share is too few for the
    /// consumer. Together they are at most what the cube starts with.
    pub(super) fn registers(self) -> Option<[usize; 2]> {
        match self.tokens / GROUP_ROWS {
            3 => Some([32, 160]),
            2 if self.outputs > 128 => Some([40, 232]),
            _ => None,
        }
    }
}
