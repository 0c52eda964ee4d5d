//! The order in which tiles of the output are computed: Triton's grouped ordering, or CUTLASS's
//! threadblock swizzle.

use super::groups::{Grouping, Groups};
use crate::common::{assembly::eviction_policy, variant::Variant};
use cubecl::prelude::*;

/// With bands of this many tokens, tiles that run together cover a near square, whose operands stay
/// in the L2 cache.
const BAND_TOKENS: usize = 2048;
const SHORT_TOKENS: usize = 64;

/// Tiles go down a band of tokens, then across the outputs, then on to the next band. With groups, a band
/// is one tile tall.
#[derive(CubeLaunch, CubeType)]
pub struct Tiling {
    /// In the inputs.
    pub blocks: usize,
    pub tiles: usize,
    /// The tiles that start while an earlier kernel may still run.
    pub first_wave: usize,
    down: usize,
    across: usize,
    /// From a gate's row of the weights to its up projection's.
    pub half: usize,
    pub grouping: ComptimeOption<Grouping>,
    #[cube(comptime)]
    pub tokens: usize,
    #[cube(comptime)]
    outputs: usize,
    #[cube(comptime)]
    pub is_gated: bool,
    /// Whether one short tile has all the tokens, or is likely to have a group's.
    #[cube(comptime)]
    pub reads_weights_once: bool,
    #[cube(comptime)]
    _variant: Variant,
}

/// A tile's first token and first output.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Origin {
    pub token: usize,
    pub output: usize,
}

impl Tiling {
    /// For operands of these `rows`. It also returns the number of tiles.
    pub fn arg(
        rows: [usize; 2],
        groups: Option<&Groups>,
        is_gated: bool,
        [tall, wide]: [usize; 2],
        blocks: usize,
        processors: usize,
    ) -> (TilingLaunch, usize) {
        let [down, across] = groups
            .map_or([rows[0].div_ceil(tall), rows[1].div_ceil(wide)], |own| {
                [own.tiles(tall), own.outputs.div_ceil(if is_gated { wide / 2 } else { wide })]
            });
        let tiling = TilingLaunch::new(
            blocks,
            down * across,
            processors,
            down,
            across,
            rows[1] / groups.map_or(1, |groups| groups.count) / 2,
            groups.map(|groups| groups.arg(rows, tall)).into(),
            tall,
            wide,
            is_gated,
            tall <= SHORT_TOKENS && (groups.is_some() || down == 1),
            Groups::variant(groups),
        );
        (tiling, down * across)
    }
}

#[cube]
impl Tiling {
    /// A tile past the last starts past the last token.
    pub fn origin(&self, tile: usize) -> Origin {
        let band = comptime![if self.grouping.is_some() { 1 } else { BAND_TOKENS / self.tokens }];
        let clamped = min(tile, self.tiles - 1);
        let top = clamped / (band * self.across) * band;
        let (height, within) = (min(self.down - top, band.runtime()), clamped - top * self.across);
        let row = select(tile < self.tiles, top + within % height, self.down);
        Origin { token: row * self.tokens, output: within / height * self.outputs }
    }

    /// For prefetches of the weights.
    pub fn weights_policy(&self) -> u64 {
        eviction_policy(comptime![self.reads_weights_once].runtime())
    }

    /// The weights' row for a column of a tile of `width` from `output` on, if the tile's first half is gates
    /// and its second their up projections. It counts from the group's first.
    pub fn weight_row(&self, output: usize, column: usize, #[comptime] width: usize) -> usize {
        if comptime![self.is_gated] {
            let gates = comptime![width / 2];
            output / 2 + column % gates + column / gates * self.half
        } else {
            output + column
        }
    }
}
