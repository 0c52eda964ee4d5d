//! What a kernel is compiled for.

/// The tokens that a plane takes at once on the matrix units.
pub const TILE: usize = 16;
/// The heads that the matrix units take at once.
pub const HAND: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Geometry {
    /// Whether a stream is a plane on the matrix units.
    pub on_matrices: bool,
    pub units: usize,
    /// The tokens that a stream takes at once.
    pub depth: usize,
    /// Of a stream.
    pub lanes: usize,
    /// In a head.
    pub vectors: usize,
    /// The vectors in one load from the cache.
    pub cell: usize,
    /// The query heads of a cube.
    pub heads: usize,
    /// Whether FP8 is widened by the device's own instruction.
    pub converts: bool,
}

impl Geometry {
    pub fn streams(self) -> usize {
        self.units / self.lanes
    }

    /// The vectors of a head that a lane has, off the matrix units.
    pub fn turns(self) -> usize {
        self.vectors.div_ceil(self.lanes)
    }

    /// In a head.
    pub fn cells(self) -> usize {
        self.vectors / self.cell
    }

    /// The heads whose scores are dealt out among as many neighbouring lanes.
    pub fn hand(self) -> usize {
        if self.on_matrices { HAND } else { self.lanes.min(1 << self.heads.trailing_zeros()) }
    }

    /// The heads that a lane scores.
    pub fn hands(self) -> usize {
        self.heads.div_ceil(self.hand())
    }

    /// The tokens that a cube takes at once.
    pub fn stride(self) -> usize {
        self.streams() * self.depth
    }
}

/// What a lane loads at once: its share of one head of some tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Spread {
    pub tokens: usize,
    /// From one of them to the next.
    pub spacing: usize,
    /// Those that take a head's cells in turn.
    pub lanes: usize,
    /// In a head.
    pub cells: usize,
}

impl Spread {
    /// The cells of a head that a lane has.
    pub fn turns(self) -> usize {
        self.cells.div_ceil(self.lanes)
    }

    pub fn loads(self) -> usize {
        self.tokens * self.turns()
    }
}
