//! The bins of a wide row's first histogram.

use super::{batch::Row, histogram::Bin, rank::*, window::Window};
use crate::parts::weight::depth;
use cubecl::prelude::*;

/// The keys by which rounding usually moves the edge of a bin, at most.
const MARGIN: u32 = 128;

/// Steps of value from a row's peak down to its floor. They shorten with depth, as tokens crowd
/// there. The last bin takes all the rest.
#[derive(CubeType)]
pub struct Steps {
    peak: u32,
    floor: u32,
    /// Scales a depth to the square root of its bin.
    scale: f32,
    #[cube(comptime)]
    bins: u32,
}

#[cube]
impl Steps {
    pub fn new(row: &Row, peak: u32, floor: u32, #[comptime] bins: u32) -> Steps {
        // Trained models span less than this, and top-p never reaches below it.
        let deepest = 32.0 * clamp(row.temperature, 1.0, 1e30f32);
        let span = clamp(depth(value_of(floor), value_of(peak)), 1e-30f32, deepest);
        Steps { peak, floor, scale: comptime![(bins as f32).sqrt()] / span, bins }
    }

    pub fn bin(&self, value: f32) -> u32 {
        let root = depth(value, value_of(self.peak)) * self.scale;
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
            population: bin.inside.count,
        }
    }

    /// Found by bisection, since only `bin` itself knows how it rounds. The first two probes lie
    /// either side of an estimate, which usually leaves little to search.
    fn lowest_key_before(&self, bin: u32) -> u32 {
        let estimate = key_below(value_of(self.peak), (bin as f32).sqrt() / self.scale);
        let mut low = self.floor;
        let mut high = self.peak + 1;
        let mut probes = 0u32;
        while low < high {
            let beside = select(probes == 0, estimate + MARGIN, estimate - MARGIN);
            let probe = select(probes < 2, clamp(beside, low, high - 1), low + (high - low) / 2);
            let before = self.bin(value_of(probe)) < bin;
            high = select(before, probe, high);
            low = select(before, low, probe + 1);
            probes += 1;
        }
        low
    }
}
