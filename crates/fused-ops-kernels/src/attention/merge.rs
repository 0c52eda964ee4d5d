//! Partial online softmaxes: those of a cube's lane groups, and the split-K partials of a sequence.

use super::{
    finish::Finish,
    geometry::Geometry,
    indexing::{Task, lane_group},
    score::INITIAL_MAX,
};
use crate::common::{math::exp, reduce::*, view::*};
use cubecl::prelude::*;

/// The ranges that a lane loads at once.
const BATCH: usize = 4;

/// The split-K partial results of each head, for a second launch to merge. Those of a query with one range are
/// not touched.
#[derive(CubeLaunch, CubeType)]
pub struct Partials<N: Size> {
    /// `[range, head, vector]`.
    sums: Box<[Vector<f32, N>]>,
    /// Pairs: each token's first range and how many it has, and then the max and the softmax's
    /// denominator of each `[range, head]`.
    stats: Box<[f32]>,
    pub tokens: usize,
    finish: Finish,
}

/// One vector of what a cube has summed for one of its heads.
#[derive(CubeType)]
pub struct HeadSums<N: Size> {
    pub head: usize,
    pub vector: usize,
    pub sum: Vector<f32, N>,
    /// The score that the weights are relative to, and their sum.
    pub maximum: f32,
    pub total: f32,
}

/// A unit's share of a token's merge.
#[derive(CubeType)]
pub struct Place {
    pub coord: RowCoord,
    pub vector: usize,
    /// Among those that share the vector.
    pub lane: usize,
    /// Whether it is the first of those, and the vector exists.
    pub stores: bool,
}

#[cube]
impl<N: Size> Partials<N> {
    /// To the output if the task is its query's only one, and otherwise here. A head has `vectors`.
    pub fn write<F: Float>(
        &mut self,
        output: &mut Strided<F, N>,
        task: &Task,
        sums: HeadSums<N>,
        #[comptime] vectors: usize,
    ) {
        let factor = self.factor(task, sums.head, sums.maximum, sums.total, sums.vector == 0);
        let mut scaled = Array::<Vector<f32, N>>::new(1usize);
        scaled[0] = sums.sum * Vector::new(factor);
        self.store::<F>(output, task, sums.head, sums.vector, &scaled, comptime![[1, 1, vectors]]);
    }

    /// What the sums of the task's `head` are multiplied by before they are stored. A unit that `records` also
    /// stores their statistics.
    pub fn factor(
        &mut self,
        task: &Task,
        head: usize,
        maximum: f32,
        total: f32,
        records: bool,
    ) -> f32 {
        let (coord, mut factor) = (task.coord(head), 1.0f32);
        if task.is_whole {
            factor = self.finish.factor(coord, maximum, total, records);
        } else if records {
            let stats = self.stats_at(self.entry(task.range, coord.head));
            self.stats[stats] = maximum;
            self.stats[stats + 1] = total;
        }
        factor
    }

    /// Stores vectors of a head from `first` on, which have their [`factor`](Self::factor). `shape` is their
    /// number, their spacing, and the vectors of a head.
    pub fn store<F: Float>(
        &mut self,
        output: &mut Strided<F, N>,
        task: &Task,
        head: usize,
        first: usize,
        sums: &Array<Vector<f32, N>>,
        #[comptime] shape: [usize; 3],
    ) {
        let (coord, count, spacing) = (task.coord(head), comptime![shape[0]], comptime![shape[1]]);
        if task.is_whole {
            #[unroll]
            for index in 0..count {
                output.store(coord, first + index * spacing, sums[index]);
            }
        } else {
            let start = self.entry(task.range, coord.head) * comptime![shape[2]] + first;
            #[unroll]
            for index in 0..count {
                self.sums[start + index * spacing] = sums[index];
            }
        }
    }

    /// Of a query.
    pub fn heads(&self) -> usize {
        self.finish.heads
    }

    pub fn set_ranges(&mut self, token: usize, first: usize, count: usize) {
        self.stats[2 * token] = first as f32;
        self.stats[2 * token + 1] = count as f32;
    }

    /// A token's first range, and the end of its last.
    pub fn ranges(&self, token: usize, most: usize) -> (usize, usize) {
        let first = self.stats[2 * token] as usize;
        (first, min(first + self.stats[2 * token + 1] as usize, most))
    }

    /// The result for a vector of a head, which has `vectors`. Each of `lanes` takes interleaved ranges from
    /// `first` to `end`. The whole cube must call.
    pub fn merged(
        &mut self,
        place: &Place,
        first: usize,
        end: usize,
        #[comptime] vectors: usize,
        #[comptime] lanes: LaneSet,
    ) -> Vector<f32, N> {
        let (coord, vector, step) = (place.coord, place.vector, comptime![lanes.count as usize]);
        let (mut sum, mut total) = (Vector::<f32, N>::new(0.0f32), 0.0f32);
        let mut maximum = INITIAL_MAX.runtime();
        for start in range_stepped(first + place.lane, end, comptime![BATCH * step].runtime()) {
            let mut sums = Array::<Vector<f32, N>>::new(BATCH);
            let mut stats = Array::<f32>::new(2 * BATCH);
            #[unroll]
            for own in 0..BATCH {
                let index = self.entry(min(start + own * step, end - 1), coord.head);
                sums[own] = self.sums[index * vectors + vector];
                stats[2 * own] = self.stats[self.stats_at(index)];
                stats[2 * own + 1] = self.stats[self.stats_at(index) + 1];
            }
            #[unroll]
            for own in 0..BATCH {
                let exists = start + own * step < end;
                let new_max = select(exists, max(maximum, stats[2 * own]), maximum);
                let (correction, weight) = (exp(maximum - new_max), exp(stats[2 * own] - new_max));
                let added = sum * Vector::new(correction) + sums[own] * Vector::new(weight);
                sum = select(exists, added, sum);
                total = select(exists, total * correction + stats[2 * own + 1] * weight, total);
                maximum = new_max;
            }
        }

        let top = max_over::<f32>(maximum, lanes);
        let correction = exp(maximum - top);
        total = sum_over(total * correction, lanes);
        #[unroll]
        for column in 0..N::value() {
            let joined = sum_over(sum.extract(column) * correction, lanes);
            sum.insert(column, joined);
        }
        sum * Vector::new(self.finish.factor(coord, top, total, place.stores && vector == 0))
    }

    fn entry(&self, range: usize, head: usize) -> usize {
        range * self.finish.heads + head
    }

    fn stats_at(&self, entry: usize) -> usize {
        2 * (self.tokens + entry)
    }
}

/// The partial results of a cube's lane groups, in shared memory.
#[derive(CubeType)]
pub struct SharedPartials<N: Size> {
    /// `[head, lane group, vector]`.
    sums: Shared<[Vector<f32, N>]>,
    /// `[head, lane group]`, as are the totals.
    maxes: Shared<[f32]>,
    totals: Shared<[f32]>,
    /// The vectors of a head that it has room for.
    #[cube(comptime)]
    width: usize,
    #[cube(comptime)]
    geometry: Geometry,
}

#[cube]
impl<N: Size> SharedPartials<N> {
    pub fn new(#[comptime] width: usize, #[comptime] geometry: Geometry) -> SharedPartials<N> {
        let entries = comptime![geometry.heads * geometry.lane_groups()];
        SharedPartials::<N> {
            sums: Shared::new_slice(comptime![entries * width]),
            maxes: Shared::new_slice(entries),
            totals: Shared::new_slice(entries),
            width,
            geometry,
        }
    }

    pub fn store_stats(&mut self, head: usize, maximum: f32, total: f32) {
        let entry = self.own_entry(head);
        self.maxes[entry] = maximum;
        self.totals[entry] = total;
    }

    pub fn store_sum(&mut self, head: usize, vector: usize, sum: Vector<f32, N>) {
        let entry = self.own_entry(head);
        self.sums[entry * comptime![self.width] + vector] = sum;
    }

    /// Merges what was stored, and writes it as each head's vectors from `start` on. The whole cube
    /// must call.
    pub fn merge<F: Float>(
        &self,
        output: &mut Strided<F, N>,
        partials: &mut Partials<N>,
        task: &Task,
        start: usize,
    ) {
        let (geometry, width) = (comptime![self.geometry], comptime![self.width]);
        let (items, lane_groups) =
            (comptime![geometry.heads * width], comptime![geometry.lane_groups()]);
        sync_cube();
        for item in
            range_stepped(UNIT_POS as usize, items.runtime(), comptime![geometry.units].runtime())
        {
            let (head, column) = (item / width, item % width);
            let mut maximum = self.maxes[head * lane_groups];
            #[unroll(lane_groups <= 16)]
            for other in 1..lane_groups {
                maximum = max(maximum, self.maxes[head * lane_groups + other]);
            }
            let (mut sum, mut total) = (Vector::<f32, N>::new(0.0f32), 0.0f32);
            #[unroll(lane_groups <= 16)]
            for other in 0..lane_groups {
                let entry = head * lane_groups + other;
                let correction = exp(self.maxes[entry] - maximum);
                sum += self.sums[entry * width + column] * Vector::new(correction);
                total += self.totals[entry] * correction;
            }

            if start + column < comptime![geometry.value_vectors] {
                let sums = HeadSums::<N> { head, vector: start + column, sum, maximum, total };
                partials.write::<F>(output, task, sums, comptime![geometry.value_vectors]);
            }
        }
        sync_cube();
    }

    fn own_entry(&self, head: usize) -> usize {
        head * comptime![self.geometry.lane_groups()] + lane_group(comptime![self.geometry])
    }
}
