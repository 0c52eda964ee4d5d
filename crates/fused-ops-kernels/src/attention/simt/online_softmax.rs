//! The online softmax of a lane group, and its weighted sums of values.
//!
//! Each lane has a slice of every head, but scores only one head of each head tile, and shuffles
//! its weights to the other lanes. Heads are XOR-swizzled over a lane's registers, so that no
//! shuffle needs a select.

use crate::{
    attention::{
        geometry::Geometry,
        indexing::{Task, group_lane, lane_load},
        merge::{Partials, SharedPartials},
        score::{INITIAL_MAX, Scoring},
    },
    common::{math::exp, reduce::reduce_scatter_sum, view::Strided},
    kv_cache::store::{Fetched, StoreView},
};
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct OnlineSoftmax<N: Size> {
    /// `[register, step]`, as are the sums.
    queries: Array<Vector<f32, N>>,
    sums: Array<Vector<f32, N>>,
    /// Of the head in the first register of each head tile, as are the totals (the denominators).
    maxes: Array<f32>,
    totals: Array<f32>,
    #[cube(comptime)]
    geometry: Geometry,
}

/// Which of the cube's heads this lane has in `register`.
#[cube]
fn head_in(#[comptime] register: usize, #[comptime] geometry: Geometry) -> usize {
    (UNIT_POS as usize % comptime![geometry.heads_per_tile()]) ^ register
}

/// `own`, from the lane that scores the head which this lane has at `offset` in a head tile.
#[cube]
fn from_scoring_lane(own: f32, #[comptime] offset: usize) -> f32 {
    if comptime![offset == 0] { own } else { plane_shuffle_xor(own, comptime![offset as u32]) }
}

#[cube]
impl<N: Size> OnlineSoftmax<N> {
    pub fn new<F: Float>(
        source: &Strided<F, N>,
        task: &Task,
        #[comptime] geometry: Geometry,
    ) -> OnlineSoftmax<N> {
        let (heads, steps) = (comptime![geometry.heads], comptime![geometry.vectors_per_lane()]);
        let head_tiles = comptime![geometry.head_tiles()];
        let mut queries = Array::<Vector<f32, N>>::new(comptime![heads * steps]);
        let mut sums = Array::<Vector<f32, N>>::new(comptime![heads * steps]);
        #[unroll]
        for register in 0..heads {
            let coord = task.coord(head_in(register, geometry));
            #[unroll]
            for step in 0..steps {
                // Lanes past the end repeat the last vector.
                let vector = lane_load(group_lane(geometry), step, comptime![geometry.lanes]);
                queries[register * steps + step] =
                    source.load(coord, min(vector, comptime![geometry.vectors - 1].runtime()));
                sums[register * steps + step] = Vector::new(0.0f32);
            }
        }
        let (mut maxes, mut totals) =
            (Array::<f32>::new(head_tiles), Array::<f32>::new(head_tiles));
        #[unroll]
        for head_tile in 0..head_tiles {
            maxes[head_tile] = INITIAL_MAX;
            totals[head_tile] = 0.0;
        }
        OnlineSoftmax::<N> { queries, sums, maxes, totals, geometry }
    }

    /// As `[head_tile, token]`. The whole plane must call.
    pub fn scores<F: Float, W: Size>(
        &self,
        keys: &StoreView<F, N, W>,
        fetched: &Fetched<F, N, W>,
        exist: &Array<bool>,
        scoring: &Scoring,
    ) -> Array<f32> {
        let geometry = comptime![self.geometry];
        let (depth, steps) = (comptime![geometry.depth], comptime![geometry.vectors_per_lane()]);
        let (head_tiles, converts) =
            (comptime![geometry.head_tiles()], comptime![geometry.converts]);
        let mut scores = Array::<f32>::new(comptime![head_tiles * depth]);
        #[unroll]
        for token in 0..depth {
            let mut key = Array::<Vector<f32, N>>::new(steps);
            #[unroll]
            for step in 0..steps {
                key[step] = keys.widen(fetched, token * steps + step, converts);
            }
            #[unroll]
            for head_tile in 0..head_tiles {
                let score = scoring.of(self.product(head_tile, &key) * keys.scale(converts));
                scores[head_tile * depth + token] = select(exist[token], score, INITIAL_MAX);
            }
        }
        scores
    }

    /// Adds the values, without their store's scale. The whole plane must call.
    pub fn add<F: Float, W: Size>(
        &mut self,
        values: &StoreView<F, N, W>,
        fetched: &Fetched<F, N, W>,
        exist: &Array<bool>,
        scores: &Array<f32>,
    ) {
        let geometry = comptime![self.geometry];
        let (depth, steps) = (comptime![geometry.depth], comptime![geometry.vectors_per_lane()]);
        let (head_tiles, converts) =
            (comptime![geometry.head_tiles()], comptime![geometry.converts]);
        #[unroll]
        for head_tile in 0..head_tiles {
            let mut new_max = self.maxes[head_tile];
            #[unroll]
            for token in 0..depth {
                new_max = max(new_max, scores[head_tile * depth + token]);
            }
            self.rescale(head_tile, new_max);
        }
        #[unroll]
        for token in 0..depth {
            let mut value = Array::<Vector<f32, N>>::new(steps);
            #[unroll]
            for step in 0..steps {
                let widened = values.widen(fetched, token * steps + step, converts);
                // A weight of 0 is not enough, as another sequence's slot may hold NaN.
                value[step] = select(exist[token], widened, Vector::new(0.0f32));
            }
            #[unroll]
            for head_tile in 0..head_tiles {
                let weight = exp(scores[head_tile * depth + token] - self.maxes[head_tile]);
                self.add_weighted(head_tile, &value, select(exist[token], weight, 0.0));
            }
        }
    }

    pub fn scale_sums(&mut self, scale: f32) {
        #[unroll]
        for index in 0..comptime![self.geometry.heads * self.geometry.vectors_per_lane()] {
            self.sums[index] *= Vector::new(scale);
        }
    }

    /// Merges with the cube's other lane groups, one vector of each lane at a time. The whole cube
    /// must call.
    pub fn merge<F: Float>(
        &self,
        output: &mut Strided<F, N>,
        partials: &mut Partials<N>,
        task: &Task,
    ) {
        let geometry = comptime![self.geometry];
        let (lanes, steps) = (comptime![geometry.lanes], comptime![geometry.vectors_per_lane()]);
        let (mut shared, lane) = (SharedPartials::<N>::new(lanes, geometry), group_lane(geometry));
        if lane < comptime![geometry.heads_per_tile()] {
            #[unroll]
            for head_tile in 0..comptime![geometry.head_tiles()] {
                let head = head_in(comptime![head_tile * geometry.heads_per_tile()], geometry);
                shared.store_stats(head, self.maxes[head_tile], self.totals[head_tile]);
            }
        }
        #[unroll(steps <= 4)]
        for step in 0..steps {
            #[unroll]
            for register in 0..comptime![geometry.heads] {
                shared.store_sum(
                    head_in(register, geometry),
                    lane,
                    self.sums[register * steps + step],
                );
            }
            shared.merge::<F>(output, partials, task, step * lanes);
        }
    }

    /// The dot product of a key and the query that this lane scores in `head_tile`.
    fn product(&self, #[comptime] head_tile: usize, key: &Array<Vector<f32, N>>) -> f32 {
        let geometry = comptime![self.geometry];
        let (lanes, steps) = (comptime![geometry.lanes], comptime![geometry.vectors_per_lane()]);
        let tile_heads = comptime![geometry.heads_per_tile()];
        let mut terms = Array::<f32>::new(tile_heads);
        #[unroll]
        for offset in 0..tile_heads {
            let mut term = 0.0f32;
            #[unroll]
            for step in 0..steps {
                let query =
                    self.queries[comptime![(head_tile * tile_heads + offset) * steps + step]];
                let (slice, mut sum) = (key[step], term);
                #[unroll]
                for column in 0..N::value() {
                    sum = fma(query.extract(column), slice.extract(column), sum);
                }
                let is_whole = comptime![(step + 1) * lanes <= geometry.vectors];
                let is_own =
                    lane_load(group_lane(geometry), step, lanes) < comptime![geometry.vectors];
                term = select(is_whole.runtime() || is_own, sum, term);
            }
            terms[offset] = term;
        }
        reduce_scatter_sum(&mut terms, tile_heads, comptime![lanes as u32])
    }

    /// Rescales the sums and the total of `head_tile` to a new max.
    fn rescale(&mut self, #[comptime] head_tile: usize, new_max: f32) {
        let (tile_heads, steps) = (
            comptime![self.geometry.heads_per_tile()],
            comptime![self.geometry.vectors_per_lane()],
        );
        let own = exp(self.maxes[head_tile] - new_max);
        self.maxes[head_tile] = new_max;
        self.totals[head_tile] *= own;
        #[unroll]
        for offset in 0..tile_heads {
            let correction = Vector::new(from_scoring_lane(own, offset));
            #[unroll]
            for step in 0..steps {
                self.sums[comptime![(head_tile * tile_heads + offset) * steps + step]] *=
                    correction;
            }
        }
    }

    fn add_weighted(
        &mut self,
        #[comptime] head_tile: usize,
        value: &Array<Vector<f32, N>>,
        own_weight: f32,
    ) {
        let (tile_heads, steps) = (
            comptime![self.geometry.heads_per_tile()],
            comptime![self.geometry.vectors_per_lane()],
        );
        self.totals[head_tile] += own_weight;
        #[unroll]
        for offset in 0..tile_heads {
            let weight = Vector::new(from_scoring_lane(own_weight, offset));
            #[unroll]
            for step in 0..steps {
                let index = comptime![(head_tile * tile_heads + offset) * steps + step];
                self.sums[index] = fma(value[step], weight, self.sums[index]);
            }
        }
    }
}
