//! A row's max, mass and candidate threshold, from its chunks' summaries alone.
//!
//! Chunk `c` lies in column `c % columns`, and a unit visits whole adjacent columns. So the chunks
//! are taken in one order, whatever the number of units.

use super::{batch::*, histogram::*, rank::*, tally::*};
use crate::common::{
    assembly::opaque,
    weight::{from_bits, gap},
};
use cubecl::prelude::*;

/// The threshold's bins grow with the gap below the max, from 2^-8 through 16 octaves.
const SMALLEST_GAP_BITS: u32 = (127 - 8) << 23;
const OCTAVES_BITS: u32 = 16 << 23;
/// Loops over up to this many chunks are unrolled, so that their loads are in flight together.
const MOST_UNROLLED: u32 = 24;

impl KernelConfig {
    pub fn columns_per_unit(&self) -> u32 {
        self.columns.div_ceil(self.cube.units)
    }

    fn most_visits(&self) -> u32 {
        self.columns_per_unit() * self.levels
    }

    pub fn unrolls(&self) -> bool {
        self.most_visits() <= MOST_UNROLLED
    }
}

/// The levels of `row` that a unit visits. A constant, if the loop is unrolled.
#[cube]
fn levels(row: &Row, #[comptime] config: KernelConfig) -> u32 {
    if comptime![config.has_entries && !config.unrolls()] {
        row.chunks.div_ceil(comptime![config.columns])
    } else {
        comptime![config.levels].runtime()
    }
}

/// The chunks of `row` that a unit visits. A constant, if the loop is unrolled.
#[cube]
pub fn visits(row: &Row, #[comptime] config: KernelConfig) -> u32 {
    if comptime![config.unrolls()] {
        comptime![config.most_visits()].runtime()
    } else {
        levels(row, config) * comptime![config.columns_per_unit()]
    }
}

/// The chunk of this unit's visit number `visit`. It may be past the row.
#[cube]
pub fn visited(row: &Row, visit: u32, #[comptime] config: KernelConfig) -> u32 {
    let levels = levels(row, config);
    let (own_column, level) = (visit / levels, visit % levels);
    let column = opaque(UNIT_POS) * comptime![config.columns_per_unit()] + own_column;
    select(column < comptime![config.columns], level * comptime![config.columns] + column, u32::MAX)
}

/// The max keys of a unit's chunks. They are held only if loops over them are unrolled.
#[derive(CubeType)]
pub struct Maxima {
    keys: Array<u32>,
}

#[cube]
impl<F: Float, N: Size> Batch<F, N> {
    pub fn maxima(&self, row: &Row) -> Maxima {
        let config = comptime![self.config];
        let held = comptime![if config.unrolls() { config.most_visits() } else { 0 }];
        let mut keys = Array::<u32>::new(comptime![held.max(1) as usize]);
        #[unroll]
        for visit in 0..held {
            keys[visit as usize] = self.chunk_max(row, visited(row, visit, config));
        }
        Maxima { keys }
    }

    /// The max key of the chunk that is [`visited`].
    pub fn visited_max(&self, row: &Row, maxima: &Maxima, visit: u32) -> u32 {
        let config = comptime![self.config];
        if comptime![config.unrolls()] {
            maxima.keys[visit as usize]
        } else {
            self.chunk_max(row, visited(row, visit, config))
        }
    }

    /// The highest key among this unit's chunks.
    pub fn own_max(&self, row: &Row, maxima: &Maxima) -> u32 {
        let config = comptime![self.config];
        let mut maximum = EXCLUDED.runtime();
        #[unroll(config.unrolls())]
        for visit in 0..visits(row, config) {
            maximum = max(maximum, self.visited_max(row, maxima, visit));
        }
        maximum
    }

    /// The mass of this unit's chunks, in a row whose weights the scan summed.
    pub fn own_mass(&self, row: &Row, scale: Scale) -> Tally {
        let config = comptime![self.config];
        let mut mass = 0u64;
        #[unroll(config.unrolls())]
        for visit in 0..visits(row, config) {
            mass += self.chunk_mass(row, visited(row, visit, config), scale);
        }
        Tally { count: 0, mass }
    }

    /// A key such that the tokens at or above it meet `goal`, or else [`LOWEST`].
    ///
    /// Each column's max is a token of the row, so a threshold above which those alone meet the
    /// goal is safe. It is also tight, as the best tokens seldom share a column. The whole cube
    /// must call, with `histogram` cleared.
    pub fn threshold(
        &self,
        row: &Row,
        maxima: &Maxima,
        scale: Scale,
        goal: Tally,
        histogram: &mut Histogram,
        prefix_sum: &mut PrefixSum,
    ) -> u32 {
        let config = comptime![self.config];
        let bin_bits = comptime![OCTAVES_BITS / config.bins];
        #[unroll(config.unrolls())]
        for column in 0..comptime![config.columns_per_unit()] {
            let mut maximum = EXCLUDED.runtime();
            #[unroll(config.unrolls())]
            for level in 0..levels(row, config) {
                let visit = column * levels(row, config) + level;
                maximum = max(maximum, self.visited_max(row, maxima, visit));
            }
            let bits = u32::reinterpret(gap(value_of(maximum), scale.maximum));
            let bin = (max(bits, SMALLEST_GAP_BITS) - SMALLEST_GAP_BITS) / bin_bits;
            if bin < comptime![config.bins] {
                if goal.mass == u64::MAX {
                    histogram.add_count(bin, 1);
                } else {
                    histogram.add_mass(bin, scale.mass(maximum));
                }
            }
        }
        sync_cube();
        let bin = histogram.locate(prefix_sum, Tally::zero(), goal);
        let largest_gap = from_bits(SMALLEST_GAP_BITS + (bin.index + 1) * bin_bits);
        select(bin.index < comptime![config.bins], key_below(scale.maximum, largest_gap), LOWEST)
    }
}
