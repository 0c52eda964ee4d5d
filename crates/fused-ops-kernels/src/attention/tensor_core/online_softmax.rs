//! A plane's online softmax, and its weighted sums of values.

use super::{hi_lo::*, layout::*};
use crate::{
    attention::{
        geometry::Geometry, indexing::lane_vector, merge::SharedPartials, score::INITIAL_MAX,
    },
    common::{
        fp8::WORD,
        math::exp,
        mma::*,
        reduce::{max_over, sum_over},
        weight::{NEG_INFINITY_BITS, from_bits},
        widen::{Pairs, zipped_halves, zipped_pairs},
    },
    kv_cache::store::Fetched,
};
use cubecl::prelude::*;

/// A score this far below its round's max still has a weight that two f16 keep to an f32's
/// precision.
const ROUND_RANGE: f32 = 18.0;
/// A score this far below the running max has a weight of 0 in f32.
const UNDERFLOW_GAP: f32 = 104.0;

/// The weight of a round's max score. It is taken out again at the end.
fn max_weight(mma: Mma) -> f32 {
    if is_bf16(mma) { 1.0 } else { 32768.0 }
}

/// The vectors of a value that a lane has.
fn value_vectors(geometry: Geometry) -> usize {
    geometry.vectors / geometry.instruction().columns()
}

/// The columns of a head that a lane sums.
fn lane_columns(geometry: Geometry) -> usize {
    let mma = geometry.instruction();
    value_vectors(geometry) * WORD / mma.lane_rows() * lane_sums(mma)
}

/// A lane's columns of its four tokens, as the instruction's rows.
#[derive(CubeType)]
pub struct Values {
    rows: Array<Fragment>,
}

#[cube]
impl Values {
    pub fn new<F: Float, N: Size, W: Size>(
        fetched: &Fetched<F, N, W>,
        #[comptime] geometry: Geometry,
    ) -> Values {
        let words = comptime![value_vectors(geometry)];
        let mut rows = Array::<Fragment>::new(comptime![words * 4]);
        #[unroll]
        for word in 0..words {
            #[unroll]
            for half in 0..2usize {
                // On NVIDIA a pair has the two tokens that one line scores.
                let early = zipped::<F, N, W>(fetched, word, half, geometry);
                let late = zipped::<F, N, W>(fetched, comptime![words + word], half, geometry);
                #[unroll]
                for column in 0..2usize {
                    let mut row = Fragment::empty();
                    row.insert(0usize, early.extract(column));
                    row.insert(1usize, late.extract(column));
                    rows[word * 4 + half * 2 + column] = row;
                }
            }
        }
        Values { rows }
    }
}

/// The first or the second `half` of a fetched `vector`, each value beside that of two tokens later.
#[cube]
fn zipped<F: Float, N: Size, W: Size>(
    fetched: &Fetched<F, N, W>,
    #[comptime] vector: usize,
    #[comptime] half: usize,
    #[comptime] geometry: Geometry,
) -> Pairs {
    let later = comptime![vector + 2 * value_vectors(geometry)];
    if comptime![geometry.half().is_some()] {
        zipped_halves(
            fetched.two_words(vector).extract(half),
            fetched.two_words(later).extract(half),
        )
    } else {
        zipped_pairs(fetched.word(vector), fetched.word(later), half, comptime![geometry.converts])
    }
}

/// The state of the head that this lane has in each head tile.
#[derive(CubeType)]
pub struct OnlineSoftmax {
    /// `[head_tile, instruction, row]`, for the rows that the lane sums.
    columns: Array<f32>,
    maxes: Array<f32>,
    /// The denominators, over the tokens that the lane scores.
    totals: Array<f32>,
    #[cube(comptime)]
    geometry: Geometry,
}

#[cube]
impl OnlineSoftmax {
    pub fn new(#[comptime] geometry: Geometry) -> OnlineSoftmax {
        let (head_tiles, width) =
            (comptime![geometry.head_tiles()], comptime![lane_columns(geometry)]);
        let mut columns = Array::<f32>::new(comptime![head_tiles * width]);
        let (mut maxes, mut totals) =
            (Array::<f32>::new(head_tiles), Array::<f32>::new(head_tiles));
        #[unroll]
        for head_tile in 0..head_tiles {
            maxes[head_tile] = INITIAL_MAX;
            totals[head_tile] = 0.0;
            #[unroll]
            for column in 0..width {
                columns[head_tile * width + column] = 0.0;
            }
        }
        OnlineSoftmax { columns, maxes, totals, geometry }
    }

    /// Adds a tile, without its store's scale. f16 lacks the range of the weights, so scores far
    /// below the tile's max are deferred to a later round. The whole plane must call.
    pub fn add(&mut self, values: &Values, scores: &mut Array<f32>) {
        loop {
            let mut any_deferred = false;
            #[unroll]
            for head_tile in 0..comptime![self.geometry.head_tiles()] {
                let is_deferred = self.add_round(head_tile, values, scores);
                any_deferred = any_deferred || is_deferred;
            }
            if comptime![is_bf16(self.geometry.instruction())].runtime() || !plane_any(any_deferred)
            {
                break;
            }
        }
    }

    /// Stores the plane's partial result, with its sums times `scale`. The whole plane must call.
    pub fn store_partials<N: Size>(&self, shared: &mut SharedPartials<N>, scale: f32) {
        let geometry = comptime![self.geometry];
        let (mma, words) = (comptime![geometry.instruction()], comptime![value_vectors(geometry)]);
        // The lines whose words of a value this lane has the sums of.
        let lines = comptime![lane_sums(mma) / mma.lane_rows()];
        let unit = f32::new(comptime![1.0 / max_weight(mma)]);
        #[unroll]
        for head_tile in 0..comptime![geometry.head_tiles()] {
            let head = head_tile * comptime![geometry.heads_per_tile()] + summed_head(mma);
            let total = sum_over(self.totals[head_tile], comptime![head_lanes(mma)]);
            if head < comptime![geometry.heads] {
                if summed_row(0usize, mma) == 0 {
                    shared.store_stats(head, self.maxes[head_tile], total * unit);
                }
                #[unroll]
                for own in 0..comptime![words * lines] {
                    let (word, row) = (comptime![own / lines], comptime![own % lines]);
                    let mut sum = Vector::<f32, N>::empty();
                    #[unroll]
                    for byte in 0..WORD {
                        let index =
                            comptime![((head_tile * words + word) * WORD + byte) * lines + row];
                        sum.insert(byte, self.columns[index] * (scale * unit));
                    }
                    let vector =
                        lane_vector(summed_row(row, mma), word, comptime![mma.columns()], geometry);
                    shared.store_sum(head, vector, sum);
                }
            }
        }
    }

    /// Adds the tokens within [`ROUND_RANGE`] of each head's max score, and sets their `scores` to
    /// minus infinity. Returns whether this lane has deferred one whose weight is not 0.
    fn add_round(
        &mut self,
        #[comptime] head_tile: usize,
        values: &Values,
        scores: &mut Array<f32>,
    ) -> bool {
        let mma = comptime![self.geometry.instruction()];
        let tokens = comptime![lane_sums(mma)];
        let mut lane_max = scores[head_tile * tokens];
        #[unroll]
        for token in 1..tokens {
            lane_max = max(lane_max, scores[head_tile * tokens + token]);
        }
        let round_max = max_over::<f32>(max(lane_max, INITIAL_MAX), comptime![head_lanes(mma)]);
        let new_max = max(self.maxes[head_tile], round_max);
        let (correction, gain) = (exp(self.maxes[head_tile] - new_max), exp(round_max - new_max));
        self.maxes[head_tile] = new_max;

        let (mut weights, mut total, mut any_deferred) = (Float4::empty(), 0.0f32, false);
        #[unroll]
        for token in 0..tokens {
            let score = scores[head_tile * tokens + token];
            // NaN is never deferred.
            let is_deferred = comptime![!is_bf16(mma)].runtime() && round_max - score > ROUND_RANGE;
            let weight = select(
                is_deferred,
                0.0,
                exp(score - round_max) * f32::new(comptime![max_weight(mma)]),
            );
            scores[head_tile * tokens + token] =
                select(is_deferred, score, from_bits(NEG_INFINITY_BITS));
            any_deferred = any_deferred || (is_deferred && new_max - score < UNDERFLOW_GAP);
            total += weight;
            if comptime![mma.is_nvidia()] {
                // The tokens of this lane's values are scored by two other lanes.
                #[unroll]
                for pair in 0..2usize {
                    let scoring_lane = (part(mma) + 4 * pair) * 4 + supplied_head(mma);
                    weights.insert(pair * 2 + token, plane_shuffle(weight, scoring_lane as u32));
                }
            } else {
                // In the order of `Values`.
                weights.insert(comptime![token % 2 * 2 + token / 2], weight);
            }
        }
        self.totals[head_tile] = fma(total, gain, self.totals[head_tile] * correction);

        let (mut terms, width) =
            (Sequence::<Column>::new(), comptime![lane_columns(self.geometry)]);
        if comptime![is_bf16(mma)] {
            let (first, second) = Column::of_bf16(weights, mma);
            terms.push(second);
            terms.push(first);
        } else {
            terms.push(Column::new(weights, false, mma));
        }
        #[unroll]
        for step in 0..comptime![width / tokens] {
            // Tensor cores round their sums down, which would add up over a long sequence. So each
            // tile is summed from zero.
            let (mut products, rows) = (Products::zeros(mma), comptime![mma.lane_rows()]);
            #[unroll]
            for term in 0..terms.len() {
                products.add(
                    values.rows[comptime![step * rows]],
                    values.rows[comptime![(step + 1) * rows - 1]],
                    terms.index(term),
                );
            }
            #[unroll]
            for row in 0..tokens {
                let index = comptime![head_tile * width + step * tokens + row];
                self.columns[index] =
                    fma(products.joined(row), gain, self.columns[index] * correction);
            }
        }
        any_deferred
    }
}
