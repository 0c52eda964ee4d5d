//! What a kernel is compiled for.

use crate::common::{
    fp8::WORD,
    mma::{Half, Mma, ROWS},
};

/// The tokens that a plane takes at once on tensor cores.
pub const TILE: usize = ROWS;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Geometry {
    /// With one, a lane group is a whole plane on tensor cores.
    pub mma: Option<Mma>,
    pub units: usize,
    /// The tokens that a lane group takes at once.
    pub depth: usize,
    /// In a lane group.
    pub lanes: usize,
    /// Those that can exchange values.
    pub plane_lanes: u32,
    /// In a head.
    pub vectors: usize,
    /// The first of those, which the output has.
    pub value_vectors: usize,
    /// In one load from the cache.
    pub vectors_per_load: usize,
    /// The query heads of a cube.
    pub heads: usize,
    /// Whether FP8 is widened by the device's own instruction.
    pub converts: bool,
}

impl Geometry {
    /// The heads in a head tile on tensor cores.
    pub fn mma_heads(mma: Mma) -> usize {
        mma.columns() / mma.lane_rows()
    }

    /// For the kernel on tensor cores.
    pub fn instruction(self) -> Mma {
        self.mma.expect("a geometry for tensor cores")
    }

    /// What the cache holds, if tensor cores take it as it is.
    pub fn half(self) -> Option<Half> {
        if let Some(Mma::Halves(_, half)) = self.mma { Some(half) } else { None }
    }

    /// The words in one load from a cache that is read as words.
    pub fn words_per_load(self, vector: usize) -> usize {
        (vector * self.vectors_per_load * if self.half().is_some() { 2 } else { 1 }).div_ceil(WORD)
    }

    /// Whether it is small enough for a processor to hold 512 units, as plans count on.
    pub fn fits_128_registers(self) -> bool {
        match self.mma {
            Some(_) => self.half().is_none() && self.head_tiles() == 1 && self.vectors <= 32,
            None => self.heads <= 4 && self.vectors_per_lane() == 1,
        }
    }

    pub fn lane_groups(self) -> usize {
        self.units / self.lanes
    }

    /// The vectors of a head that a lane has in the SIMT kernel.
    pub fn vectors_per_lane(self) -> usize {
        self.vectors.div_ceil(self.lanes)
    }

    pub fn loads_per_head(self) -> usize {
        self.vectors / self.vectors_per_load
    }

    /// The size of a *head tile*: heads that are scored together, each by one of as many adjacent
    /// lanes.
    pub fn heads_per_tile(self) -> usize {
        self.mma.map_or(self.lanes.min(1 << self.heads.trailing_zeros()), Self::mma_heads)
    }

    /// A lane scores one head of each head tile.
    pub fn head_tiles(self) -> usize {
        self.heads.div_ceil(self.heads_per_tile())
    }

    /// The tokens that a cube takes at once.
    pub fn stride(self) -> usize {
        self.lane_groups() * self.depth
    }
}

/// What a lane loads at once: its share of one head of some tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LoadPattern {
    pub tokens: usize,
    /// From one of those tokens to the next.
    pub spacing: usize,
    /// The lanes that share a head. They take interleaved loads.
    pub lanes: usize,
    pub loads_per_head: usize,
}

impl LoadPattern {
    /// The loads that a lane makes of one token's head.
    pub fn loads_per_token(self) -> usize {
        self.loads_per_head.div_ceil(self.lanes)
    }

    pub fn loads(self) -> usize {
        self.tokens * self.loads_per_token()
    }
}
