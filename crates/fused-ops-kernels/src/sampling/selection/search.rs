//! Radix select over a whole row, by one cube. Each pass bins a window's ranks by the leading 8
//! bits of their offset in it, and narrows the window to one bin, until its tokens fit the
//! candidates.

use super::{batch::*, candidates::*, chunk::*, histogram::*, rank::*, tally::*, window::*};
use crate::common::{CubeShape, reduce::Reducer};
use cubecl::prelude::*;

const BINS: u32 = 256;

#[derive(CubeType)]
pub struct Searcher {
    pub candidates: Candidates,
    pub prefix_sum: PrefixSum,
    pub keys: Reducer<u32>,
    histogram: Histogram,
    #[cube(comptime)]
    by_halves: bool,
}

#[cube]
impl Searcher {
    /// `by_halves` loads half a chunk at a time, where a whole one would spill from the registers of a
    /// full cube.
    pub fn new(#[comptime] cube: CubeShape, #[comptime] by_halves: bool) -> Searcher {
        Searcher {
            candidates: Candidates::new(),
            prefix_sum: PrefixSum::new(cube),
            keys: Reducer::<u32>::new(cube),
            histogram: Histogram::new(BINS, cube),
            by_halves,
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
            if window.count <= CAPACITY {
                window.count = self.gather::<F, N>(batch, row, &*window);
                if window.count <= CAPACITY {
                    break;
                }
            }
            self.narrow::<F, N>(batch, row, scale, window, goal);
        }
        self.candidates.sort(window.count, scale, comptime![batch.config.cube]);
        self.candidates.locate(
            window.count,
            window.before,
            goal,
            comptime![batch.config.cube.lanes],
        )
    }

    /// Pushes the window's tokens to the candidates, and counts them. The whole cube must call.
    pub fn gather<F: Float, N: Size>(
        &mut self,
        batch: &Batch<F, N>,
        row: &Row,
        window: &Window,
    ) -> u32 {
        sync_cube();
        self.candidates.clear();
        sync_cube();
        let mut cursor = RunCursor::new(self.by_halves);
        while !cursor.is_over(row) {
            cursor.advance::<F, N>(batch, row, window);
            while cursor.runs != 0 {
                let tokens = cursor.take_run::<F, N>(batch, row);
                #[unroll]
                for position in 0..RUN {
                    let rank = rank_of(key_of(tokens.bits[position]), tokens.id(position));
                    if window.holds(rank) {
                        self.candidates.push(rank);
                    }
                }
            }
        }
        sync_cube();
        self.candidates.count()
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
        let mut cursor = RunCursor::new(self.by_halves);
        while !cursor.is_over(row) {
            cursor.advance::<F, N>(batch, row, &*window);
            while cursor.runs != 0 {
                let tokens = cursor.take_run::<F, N>(batch, row);
                #[unroll]
                for position in 0..RUN {
                    let key = key_of(tokens.bits[position]);
                    let rank = rank_of(key, tokens.id(position));
                    if window.holds(rank) {
                        let bin = ((window.top - rank) >> shift) as u32;
                        self.histogram.add_token(&mut run, bin, scale.mass(key));
                        highest = max(highest, key);
                        lowest = min(lowest, key);
                    }
                }
            }
        }
        self.histogram.end_run(&mut run);
        sync_cube();

        // A goal beyond the window is lowered to its last token.
        let last = window.before.count + window.count;
        let goal = Tally { count: min(goal.count, last), mass: goal.mass };
        let bin = self.histogram.locate(&mut self.prefix_sum, window.before, goal);
        let top = window.top - ((bin.index as u64) << shift);
        let bottom = top - min((1u64 << shift) - 1, top - window.bottom);
        // Closing in on the keys that are present takes a row of ties straight to their ids.
        window.top = min(top, best_rank(self.keys.max(highest)));
        window.bottom = max(bottom, worst_rank(self.keys.min(lowest)));
        window.before = bin.before;
        window.count = bin.inside.count;
    }
}
