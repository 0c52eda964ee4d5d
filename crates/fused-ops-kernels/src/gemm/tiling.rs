//! The order in which tiles of the output are made.

use cubecl::prelude::*;

/// Tiles that run together then cover a near square, whose operands stay in the cache.
const BAND_TOKENS: usize = 2048;

/// Tiles go down a band of tokens, then across the outputs, then on to the next band.
#[derive(CubeLaunch, CubeType)]
pub struct Tiling {
    /// In the inputs.
    pub blocks: usize,
    pub tiles: usize,
    down: usize,
    across: usize,
    #[cube(comptime)]
    tokens: usize,
    #[cube(comptime)]
    outputs: usize,
}

/// A tile's first token and first output.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Corner {
    pub token: usize,
    pub output: usize,
}

impl Tiling {
    /// Also returns the number of tiles.
    pub fn arg(shape: [usize; 2], tile: [usize; 2], blocks: usize) -> (TilingLaunch, usize) {
        let [down, across] = [0, 1].map(|axis| shape[axis].div_ceil(tile[axis]));
        (TilingLaunch::new(blocks, down * across, down, across, tile[0], tile[1]), down * across)
    }
}

#[cube]
impl Tiling {
    /// A tile past the last gets a corner past the last token.
    pub fn corner(&self, tile: usize) -> Corner {
        let band = comptime![BAND_TOKENS / self.tokens];
        let clamped = min(tile, self.tiles - 1);
        let top = clamped / (band * self.across) * band;
        let (height, within) = (min(self.down - top, band.runtime()), clamped - top * self.across);
        let row = select(tile < self.tiles, top + within % height, self.down);
        Corner { token: row * self.tokens, output: within / height * self.outputs }
    }
}
