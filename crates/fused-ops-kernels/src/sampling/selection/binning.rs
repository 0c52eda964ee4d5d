//! A wide row's first histogram: its bins, and the pass that fills them.

use super::{
    batch::*, chunk::*, histogram::*, rank::*, scratch::RowResult, tally::to_mass, window::Window,
};
use crate::common::{grid::row_unit, weight::*};
use cubecl::prelude::*;

/// The keys by which rounding usually moves the edge of a bin, at most.
const MARGIN: u32 = 128;
/// The runs in half a chunk.
const HALF: usize = RUNS / 2;

/// Bins of value from a row's max down to its floor. They get narrower further down, where tokens
/// are denser. The last bin takes all the rest.
#[derive(CubeType)]
pub struct Binning {
    maximum: u32,
    floor: u32,
    /// Scales a gap below the max to the square root of its bin.
    scale: f32,
    #[cube(comptime)]
    bins: u32,
}

#[cube]
impl Binning {
    pub fn new(row: &Row, maximum: u32, floor: u32, #[comptime] bins: u32) -> Binning {
        // Trained models span less than this, and top-p never reaches below it.
        let largest_gap = 32.0 * clamp(row.temperature, 1.0, 1e30f32);
        let span = clamp(gap(value_of(floor), value_of(maximum)), 1e-30f32, largest_gap);
        Binning { maximum, floor, scale: comptime![(bins as f32).sqrt()] / span, bins }
    }

    fn bin(&self, gap: f32) -> u32 {
        let root = gap * self.scale;
        u32::cast_from(min(root * root, comptime![(self.bins - 1) as f32]))
    }

    /// The ranks that fall in `bin`. The whole cube must call, with a barrier between calls.
    pub fn window(&self, bin: &Bin) -> Window {
        let mut edges = Shared::<[u32]>::new_slice(2usize);
        for side in range_stepped(UNIT_POS, 2, CUBE_DIM) {
            edges[side as usize] = self.lowest_key_before(bin.index + side);
        }
        sync_cube();
        Window {
            top: best_rank(edges[0] - 1),
            bottom: worst_rank(edges[1]),
            before: bin.before,
            count: bin.inside.count,
        }
    }

    /// Found by bisection, since only `bin` itself knows how it rounds. The first two probes lie
    /// either side of an estimate, which usually leaves little to search.
    fn lowest_key_before(&self, bin: u32) -> u32 {
        let estimate = key_below(value_of(self.maximum), (bin as f32).sqrt() / self.scale);
        let mut low = self.floor;
        let mut high = self.maximum + 1;
        let mut probes = 0u32;
        while low < high {
            let beside = select(probes == 0, estimate + MARGIN, estimate - MARGIN);
            let probe = select(probes < 2, clamp(beside, low, high - 1), low + (high - low) / 2);
            let before = self.bin(gap(value_of(probe), value_of(self.maximum))) < bin;
            high = select(before, probe, high);
            low = select(before, low, probe + 1);
            probes += 1;
        }
        low
    }
}

/// Adds this cube's one of `parts` shares of the tokens at or above a wide row's floor.
#[cube]
pub fn fill_histogram<F: Float, N: Size>(
    batch: &Batch<F, N>,
    row: &Row,
    result: &RowResult,
    parts: u32,
    histogram: &mut Histogram,
) {
    let (floor, scale) = (rank_key(result.pivot), result.scale(row));
    let binning = Binning::new(row, result.maximum, floor, comptime![batch.config.bins]);
    let infinite = u32::reinterpret(scale.maximum) == INFINITY_BITS;
    let lowest = value_of(floor);
    // Half a chunk at a time, which spreads the row more evenly over the units.
    for half in range_stepped(row_unit(), 2 * row.chunks, parts * CUBE_DIM) {
        let is_second = half >= row.chunks;
        let chunk = half - select(is_second, row.chunks, 0);
        let first_run = select(is_second, HALF as u32, 0);
        // This pass is instruction-bound, so the usual row gets a minimal loop: no counts, which
        // only top-k needs, and no test for infinity.
        if row.top_k == 0 && !infinite {
            let tokens = batch.scanned_runs(row, chunk, first_run, HALF);
            #[unroll]
            for position in 0..HALF * RUN {
                let value = from_bits(tokens.bits[position]);
                if value >= lowest {
                    let gap = scale.maximum - value;
                    histogram.add_mass(
                        binning.bin(gap),
                        to_mass(weight_at(gap, scale.inverse_temperature)),
                    );
                }
            }
        } else if batch.chunk_max(row, chunk) >= floor {
            let mut run = Run::new();
            for at in first_run..first_run + HALF as u32 {
                let tokens = batch.scanned_runs(row, chunk, at, 1usize);
                #[unroll]
                for position in 0..RUN {
                    let key = key_of(tokens.bits[position]);
                    if key >= floor {
                        let bin = binning.bin(gap(value_of(key), scale.maximum));
                        histogram.add_token(&mut run, bin, scale.mass(key));
                    }
                }
            }
            histogram.end_run(&mut run);
        }
    }
}
