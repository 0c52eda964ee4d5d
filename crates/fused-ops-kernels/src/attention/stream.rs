//! A few lanes that walk tokens with a running softmax.

use super::plan::Geometry;
use crate::{heads::*, parts::reduce::group_sum, store::cells::Cells};
use cubecl::prelude::*;

/// A score before any other. It is finite, so that two of them are no distance apart.
pub const NO_PEAK: f32 = f32::MIN;
/// Past this, tanh is 1 in f32, and some devices overflow on the way there.
const TANH_LIMIT: f32 = 20.0;

/// From a dot product to a score.
#[derive(CubeLaunch, CubeType)]
pub struct Scoring {
    /// Over the cap, if there is one.
    scale: f32,
    cap: f32,
    #[cube(comptime)]
    is_capped: bool,
}

impl Scoring {
    pub fn arg(scale: f32, cap: Option<f32>) -> ScoringLaunch {
        ScoringLaunch::new(scale / cap.unwrap_or(1.0), cap.unwrap_or(1.0), cap.is_some())
    }
}

#[cube]
impl Scoring {
    fn of(&self, product: f32) -> f32 {
        let mut score = product * self.scale;
        if comptime![self.is_capped] {
            score = select(score > TANH_LIMIT, TANH_LIMIT, score);
            score = self.cap * select(score < -TANH_LIMIT, -TANH_LIMIT, score).tanh();
        }
        score
    }
}

/// The tokens that a stream takes at once.
#[derive(CubeType)]
pub struct Tokens {
    /// Where each one's head starts in a store. Those that do not exist point at a slot that does.
    pub starts: Array<usize>,
    pub exist: Array<bool>,
}

#[derive(CubeType)]
pub struct Stream<N: Size> {
    /// `[head, turn]`, as are the sums.
    queries: Array<Vector<f32, N>>,
    pub sums: Array<Vector<f32, N>>,
    pub peaks: Array<f32>,
    pub totals: Array<f32>,
    #[cube(comptime)]
    geometry: Geometry,
}

/// The lane's vector of a head in `turn`. Lanes past the end repeat the last.
#[cube]
fn own_vector(#[comptime] turn: usize, #[comptime] geometry: Geometry) -> usize {
    let vector = UNIT_POS as usize % comptime![geometry.lanes] + comptime![turn * geometry.lanes];
    min(vector, comptime![geometry.vectors - 1].runtime())
}

#[cube]
impl<N: Size> Stream<N> {
    pub fn new<F: Float>(
        source: &Strided<F, N>,
        first: Place,
        #[comptime] geometry: Geometry,
    ) -> Stream<N> {
        let (heads, turns) = (comptime![geometry.heads], comptime![geometry.turns()]);
        let mut queries = Array::<Vector<f32, N>>::new(comptime![heads * turns]);
        let mut sums = Array::<Vector<f32, N>>::new(comptime![heads * turns]);
        let (mut peaks, mut totals) = (Array::<f32>::new(heads), Array::<f32>::new(heads));
        #[unroll]
        for head in 0..heads {
            let place = Place { token: first.token, head: first.head + head };
            #[unroll]
            for turn in 0..turns {
                queries[head * turns + turn] = source.load(place, own_vector(turn, geometry));
                sums[head * turns + turn] = Vector::new(0.0f32);
            }
            peaks[head] = NO_PEAK;
            totals[head] = 0.0;
        }
        Stream::<N> { queries, sums, peaks, totals, geometry }
    }

    /// The whole plane must call.
    pub fn take<F: Float, W: Size>(
        &mut self,
        keys: &Cells<F, N, W>,
        values: &Cells<F, N, W>,
        tokens: &Tokens,
        scoring: &Scoring,
    ) {
        let geometry = comptime![self.geometry];
        let (depth, turns) = (comptime![geometry.depth], comptime![geometry.turns()]);
        let mut loaded_keys = Array::<Vector<f32, N>>::new(comptime![depth * turns]);
        let mut loaded_values = Array::<Vector<f32, N>>::new(comptime![depth * turns]);
        #[unroll]
        for index in 0..comptime![depth * turns] {
            let cell =
                tokens.starts[index / turns] + own_vector(comptime![index % turns], geometry);
            loaded_keys[index] = keys.read(cell);
            // Not left to a weight of 0, as another sequence's slot may hold NaN.
            loaded_values[index] =
                select(tokens.exist[index / turns], values.read(cell), Vector::new(0.0f32));
        }

        #[unroll]
        for head in 0..comptime![geometry.heads] {
            let (mut scores, mut peak) = (Array::<f32>::new(depth), self.peaks[head]);
            #[unroll]
            for token in 0..depth {
                let score = scoring.of(self.product(head, &loaded_keys, token));
                scores[token] = select(tokens.exist[token], score, NO_PEAK);
                peak = max(peak, scores[token]);
            }
            let fade = (self.peaks[head] - peak).exp();
            self.peaks[head] = peak;
            self.totals[head] *= fade;
            #[unroll]
            for turn in 0..turns {
                self.sums[head * turns + turn] *= Vector::new(fade);
            }
            #[unroll]
            for token in 0..depth {
                let weight = select(tokens.exist[token], (scores[token] - peak).exp(), 0.0);
                self.totals[head] += weight;
                #[unroll]
                for turn in 0..turns {
                    let (value, sum) =
                        (loaded_values[token * turns + turn], self.sums[head * turns + turn]);
                    self.sums[head * turns + turn] = fma(value, Vector::new(weight), sum);
                }
            }
        }
    }

    fn product(
        &self,
        #[comptime] head: usize,
        keys: &Array<Vector<f32, N>>,
        #[comptime] token: usize,
    ) -> f32 {
        let geometry = comptime![self.geometry];
        let (lanes, turns) = (comptime![geometry.lanes], comptime![geometry.turns()]);
        let mut product = 0.0f32;
        #[unroll]
        for turn in 0..turns {
            let (query, key) = (self.queries[head * turns + turn], keys[token * turns + turn]);
            let mut sum = product;
            #[unroll]
            for column in 0..N::value() {
                sum = fma(query.extract(column), key.extract(column), sum);
            }
            let is_whole = comptime![(turn + 1) * lanes <= geometry.vectors];
            let is_own = UNIT_POS as usize % lanes + turn * lanes < comptime![geometry.vectors];
            product = select(is_whole.runtime() || is_own, sum, product);
        }
        group_sum(product, comptime![lanes as u32])
    }
}
