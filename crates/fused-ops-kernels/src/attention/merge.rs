//! Merges partial online softmaxes: those of a cube's lane groups, and the split-K partials of a
//! sequence.

use super::{
    finish::Finish,
    geometry::Geometry,
    indexing::{Task, lane_group},
    score::INITIAL_MAX,
};
use crate::common::{
    dependent_launch::await_earlier_kernels, grid::row_unit, math::exp, reduce::*, view::*,
};
use cubecl::prelude::*;

/// The split-K partial results of each head, for [`merge_splits`]. Those of a query with one range are
/// not touched.
#[derive(CubeLaunch, CubeType)]
pub struct Partials<N: Size> {
    /// `[range, head, vector]`.
    sums: Box<[Vector<f32, N>]>,
    /// Pairs: each token's first range and how many it has, and then the max and the softmax's
    /// denominator of each `[range, head]`.
    stats: Box<[f32]>,
    tokens: usize,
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

/// The ranges that a lane loads at once.
const BATCH: usize = 4;

/// The split-K reduction. A row of the grid takes every few tokens, and passes over those with one range.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn merge_splits<F: Float, N: Size>(
    output: &mut Strided<F, N>,
    partials: &mut Partials<N>,
    most_ranges: usize,
    #[comptime] vectors: usize,
    #[comptime] lanes: LaneSet,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    for token in range_stepped(CUBE_POS_Y as usize, partials.tokens, CUBE_COUNT_Y as usize) {
        let (first, count) =
            (partials.stats[2 * token] as usize, partials.stats[2 * token + 1] as usize);
        if count > 1 {
            let end = min(first + count, most_ranges);
            merge_token::<F, N>(output, partials, token, first, end, vectors, lanes);
        }
    }
}

/// Adjacent lanes take adjacent vectors, and each of `lanes` takes interleaved ranges of one. The whole cube must
/// call.
#[cube]
fn merge_token<F: Float, N: Size>(
    output: &mut Strided<F, N>,
    partials: &mut Partials<N>,
    token: usize,
    first: usize,
    end: usize,
    #[comptime] vectors: usize,
    #[comptime] lanes: LaneSet,
) {
    let (spacing, step) = (comptime![lanes.spacing as usize], comptime![lanes.count as usize]);
    let (unit, items) = (row_unit() as usize, partials.finish.heads * vectors);
    let wanted = unit / comptime![spacing * step] * spacing + unit % spacing;
    let (item, lane) = (min(wanted, items - 1), unit / spacing % step);
    let (coord, vector) = (RowCoord { token, head: item / vectors }, item % vectors);
    let (mut sum, mut total) = (Vector::<f32, N>::new(0.0f32), 0.0f32);
    let mut maximum = INITIAL_MAX.runtime();
    for start in range_stepped(first + lane, end, comptime![BATCH * step].runtime()) {
        let (mut sums, mut stats) = (Array::<Vector<f32, N>>::new(BATCH), Array::<f32>::new(2 * BATCH));
        #[unroll]
        for own in 0..BATCH {
            let index = partials.entry(min(start + own * step, end - 1), coord.head);
            sums[own] = partials.sums[index * vectors + vector];
            stats[2 * own] = partials.stats[partials.stats_at(index)];
            stats[2 * own + 1] = partials.stats[partials.stats_at(index) + 1];
        }
        #[unroll]
        for own in 0..BATCH {
            let exists = start + own * step < end;
            let new_max = select(exists, max(maximum, stats[2 * own]), maximum);
            let (correction, weight) = (exp(maximum - new_max), exp(stats[2 * own] - new_max));
            sum = select(exists, sum * Vector::new(correction) + sums[own] * Vector::new(weight), sum);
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
    if lane == 0 && wanted < items {
        let factor = partials.finish.factor(coord, top, total, vector == 0);
        output.store(coord, vector, sum * Vector::new(factor));
    }
}
