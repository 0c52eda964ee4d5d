//! The exact search of a whole row, by one cube: narrow a window of ranks by histograms until
//! its tokens fit the shortlist.

use super::{batch::*, chunk::*, histogram::*, rank::*, shortlist::*, tally::*};
use crate::{
    Team,
    parts::{reduce::Reducer, weight::depth},
};
use cubecl::prelude::*;

const BINS: u32 = 256;

/// The ranks from `top` down to `bottom`.
#[derive(CubeType)]
pub struct Window {
    pub top: u64,
    pub bottom: u64,
    /// The tokens ranked above the window.
    pub before: Tally,
    /// The tokens inside it, or 0 if they are not counted yet.
    pub population: u32,
}

#[cube]
impl Window {
    fn holds(&self, rank: u64) -> bool {
        rank <= self.top && rank >= self.bottom
    }

    /// A cheap first test, which all but a few tokens fail.
    fn may_hold(&self, key: u32) -> bool {
        key <= rank_key(self.top) && key >= rank_key(self.bottom)
    }
}

#[derive(CubeType)]
pub struct Searcher {
    pub shortlist: Shortlist,
    pub ledger: Ledger,
    pub keys: Reducer<u32>,
    histogram: Histogram,
}

#[cube]
impl Searcher {
    pub fn new(#[comptime] team: Team) -> Searcher {
        Searcher {
            shortlist: Shortlist::new(),
            ledger: Ledger::new(team),
            keys: Reducer::<u32>::new(team),
            histogram: Histogram::new(BINS, team),
        }
    }

    /// The first token of a non-empty window to meet `goal`, or else its last. The whole cube
    /// must call.
    pub fn find<F: Float, N: Size>(
        &mut self,
        batch: &Batch<F, N>,
        row: &Row,
        scale: Scale,
        window: &mut Window,
        goal: Tally,
    ) -> Found {
        loop {
            if window.population <= CAPACITY {
                window.population = self.gather::<F, N>(batch, row, &*window);
                if window.population <= CAPACITY {
                    break;
                }
            }
            self.narrow::<F, N>(batch, row, scale, window, goal);
        }
        self.shortlist.order(window.population, scale);
        self.shortlist.locate(window.population, window.before, goal)
    }

    /// Offers the window's tokens to the shortlist, and counts them. The whole cube must call.
    pub fn gather<F: Float, N: Size>(
        &mut self,
        batch: &Batch<F, N>,
        row: &Row,
        window: &Window,
    ) -> u32 {
        sync_cube();
        self.shortlist.clear();
        sync_cube();
        for chunk in range_stepped(UNIT_POS, row.chunks, CUBE_DIM) {
            if batch.chunk_peak(row, chunk) >= rank_key(window.bottom) {
                let tokens = batch.scanned_runs(row, chunk, 0, RUNS);
                #[unroll]
                for place in 0..CHUNK {
                    let key = key_of(tokens.bits[place]);
                    if window.may_hold(key) {
                        let rank = rank_of(key, tokens.id(place));
                        if window.holds(rank) {
                            self.shortlist.offer(rank);
                        }
                    }
                }
            }
        }
        sync_cube();
        self.shortlist.offered()
    }

    /// Shrinks the window to the one of its bins where `goal` is met.
    fn narrow<F: Float, N: Size>(
        &mut self,
        batch: &Batch<F, N>,
        row: &Row,
        scale: Scale,
        window: &mut Window,
        goal: Tally,
    ) {
        let mut shift = 0u64;
        while (window.top - window.bottom) >> shift >= BINS as u64 {
            shift += 1;
        }
        self.histogram.clear();
        sync_cube();

        let mut run = Run::new();
        let mut highest = 0u32;
        let mut lowest = u32::MAX.runtime();
        for chunk in range_stepped(UNIT_POS, row.chunks, CUBE_DIM) {
            if batch.chunk_peak(row, chunk) >= rank_key(window.bottom) {
                // A run at a time, to keep this rare path short.
                for at in 0..RUNS as u32 {
                    let tokens = batch.scanned_runs(row, chunk, at, 1usize);
                    #[unroll]
                    for place in 0..RUN {
                        let key = key_of(tokens.bits[place]);
                        let rank = rank_of(key, tokens.id(place));
                        if window.may_hold(key) && window.holds(rank) {
                            let bin = ((window.top - rank) >> shift) as u32;
                            self.histogram.add_token(&mut run, bin, scale.mass(key));
                            highest = max(highest, key);
                            lowest = min(lowest, key);
                        }
                    }
                }
            }
        }
        self.histogram.end_run(&mut run);
        sync_cube();

        // A goal beyond the window is lowered to its last token.
        let total = self.histogram.locate(&mut self.ledger, window.before, Tally::never()).before;
        let goal = Tally { count: min(goal.count, total.count), mass: goal.mass };
        let bin = self.histogram.locate(&mut self.ledger, window.before, goal);
        let top = window.top - ((bin.index as u64) << shift);
        let bottom = top - min((1u64 << shift) - 1, top - window.bottom);
        // Closing in on the keys that are present takes a row of ties straight to their ids.
        window.top = min(top, best_rank(self.keys.max(highest)));
        window.bottom = max(bottom, worst_rank(self.keys.min(lowest)));
        window.before = bin.before;
        window.population = bin.inside.count;
    }
}

/// Equal steps of value from a row's peak down to its floor. The last bin takes all the rest.
#[derive(CubeType)]
pub struct Steps {
    peak: u32,
    floor: u32,
    per_unit_depth: f32,
    #[cube(comptime)]
    bins: u32,
}

#[cube]
impl Steps {
    pub fn new(row: &Row, peak: u32, floor: u32, #[comptime] bins: u32) -> Steps {
        // Trained models span less than this, and top-p never reaches below it.
        let deepest = 32.0 * clamp(row.temperature, 1.0, 1e30f32);
        let span = depth(value_of(floor), value_of(peak));
        Steps { peak, floor, per_unit_depth: bins as f32 / clamp(span, 1e-30f32, deepest), bins }
    }

    pub fn bin(&self, key: u32) -> u32 {
        let step = depth(value_of(key), value_of(self.peak)) * self.per_unit_depth;
        u32::cast_from(min(step, comptime![(self.bins - 1) as f32]))
    }

    pub fn window(&self, bin: &Bin) -> Window {
        Window {
            top: best_rank(self.lowest_key_before(bin.index) - 1),
            bottom: worst_rank(self.lowest_key_before(bin.index + 1)),
            before: bin.before,
            population: bin.inside.count,
        }
    }

    /// Found by bisection, since only `bin` itself knows how it rounds.
    fn lowest_key_before(&self, bin: u32) -> u32 {
        let mut low = self.floor;
        let mut high = self.peak + 1;
        while low < high {
            let middle = low + (high - low) / 2;
            let before = self.bin(middle) < bin;
            high = select(before, middle, high);
            low = select(before, low, middle + 1);
        }
        low
    }
}
