//! A tile's sizes, and its place in shared memory.

use crate::blocks::{BLOCK, SLAB};

/// The tokens that one instruction takes.
pub const PASS_TOKENS: usize = 64;
const GROUP_UNITS: usize = 128;
/// What a cube may have on any Hopper chip.
const SHARED_BYTES: usize = 227 * 1024;
/// A stage's two barriers.
pub const BARRIER_BYTES: usize = 16;
/// An aligned window that holds the scales of the widest tile's slabs, wherever they start.
pub const WINDOW_SCALES: usize = 12;
const MOST_STAGES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Hopper {
    /// The warpgroups of a cube.
    pub groups: usize,
    /// How many runs of 64 tokens each takes in turn.
    pub passes: usize,
    /// Whole slabs, up to 192.
    pub outputs: usize,
    /// The cubes of a cluster along the tokens, and along the outputs.
    pub cluster: [usize; 2],
}

impl Hopper {
    pub fn tokens(self) -> usize {
        self.groups * self.passes * PASS_TOKENS
    }

    pub fn units(self) -> usize {
        self.groups * GROUP_UNITS
    }

    pub fn cluster_cubes(self) -> usize {
        self.cluster[0] * self.cluster[1]
    }

    pub(super) fn slabs(self) -> usize {
        self.outputs / SLAB
    }

    /// A stage's codes: the tokens', then the weights'.
    pub(super) fn code_bytes(self) -> usize {
        (self.tokens() + self.outputs) * BLOCK
    }

    /// A stage's scales: the tokens', then the weights'.
    pub(super) fn scale_bytes(self) -> usize {
        (self.tokens() + WINDOW_SCALES) * size_of::<f32>()
    }

    pub(super) fn stage_bytes(self) -> usize {
        self.code_bytes() + self.scale_bytes() + BARRIER_BYTES
    }

    pub(super) fn stages(self) -> usize {
        (SHARED_BYTES / self.stage_bytes()).min(MOST_STAGES)
    }

    /// How many blocks the copies run ahead. The stages left over let a copy go to one that all
    /// warpgroups have long left, so that the plane that issues it seldom waits.
    pub(super) fn lead(self) -> usize {
        self.stages() - if self.stages() > 5 { 2 } else { 1 }
    }
}
