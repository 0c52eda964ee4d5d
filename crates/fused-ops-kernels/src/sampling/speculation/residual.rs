//! Rejection sampling, where `p` is the target's distribution and `q` the drafter's. No row of `p` is
//! written: each value comes from a logit and the selection's result.

use crate::{
    common::{reduce::Reducer, weight::*},
    sampling::{
        sampler::logprobs::own_key,
        selection::{
            batch::*,
            chunk::{RUN, RUNS},
            probability::probability,
            rank::*,
            scratch::RowResult,
            tally::*,
            threshold::{visited, visits},
        },
        slots::random::{ACCEPTANCE, REPLACEMENT, stream_bits},
    },
};
use cubecl::prelude::*;

/// The runs of a chunk that are loaded at once. With all of them, `p` and `q` would not fit in registers.
const LOADED_RUNS: usize = RUNS / 2;
pub const NO_TOKEN: u32 = u32::MAX;

/// A row of `q` for each draft.
#[derive(CubeLaunch, CubeType)]
pub struct DraftProbabilities {
    values: Box<[f32]>,
    stride: usize,
}

/// How far a unit has come through its share of `max(p - q, 0)`.
#[derive(CubeType, CubeTypeMut)]
struct Cumulative {
    mass: u64,
    /// The last with any mass that started before the wanted point.
    token: u32,
}

#[cube]
impl DraftProbabilities {
    fn at(&self, draft: usize, token: u32) -> f32 {
        self.values[draft * self.stride + token as usize]
    }

    /// Whether `q` is a finite number there, and not below 0.
    pub fn is_valid(&self, draft: usize, token: u32) -> bool {
        let bits = u32::reinterpret(self.at(draft, token));
        bits < INFINITY_BITS || bits == SIGN_BIT
    }
}

/// With probability `min(1, p / q)`, for `token`, which is draft number `draft`. The whole cube must call.
#[cube]
pub fn accepts<F: Float, N: Size>(
    batch: &Batch<F, N>,
    row: &Row,
    drafter: &DraftProbabilities,
    draft: usize,
    token: u32,
) -> bool {
    let mut keys = Reducer::<u32>::new(comptime![batch.config.cube]);
    let key = keys.max(own_key::<F, N>(batch, row, token));
    let target = probability(row, &batch.result(row), key, token, false);
    let uniform =
        f32::cast_from(high_word(stream_bits(row.random, ACCEPTANCE)) >> 8) / 16_777_216.0;
    uniform * drafter.at(draft, token) < target
}

/// Draws from `max(p - q, 0)`, or gives [`NO_TOKEN`] if rounding has left nothing of it. The whole cube
/// must call.
#[cube]
pub fn draw_residual<F: Float, N: Size>(
    batch: &Batch<F, N>,
    row: &Row,
    drafter: &DraftProbabilities,
    draft: usize,
) -> u32 {
    let mut prefix_sum = PrefixSum::new(comptime![batch.config.cube]);
    let mut tokens = Reducer::<u32>::new(comptime![batch.config.cube]);
    let result = batch.result(row);
    let own = accumulate::<F, N>(batch, row, &result, drafter, draft, 0u64).mass;
    let prefix = prefix_sum.exclusive(Tally { count: 0, mass: own });
    let random = high_word(stream_bits(row.random, REPLACEMENT));
    let (point, before) = (Tally::draw(prefix.total.mass, random).mass, prefix.before.mass);
    let mut token = NO_TOKEN.runtime();
    if before < point && before + own >= point {
        token = accumulate::<F, N>(batch, row, &result, drafter, draft, point - before).token;
    }
    tokens.min(token)
}

/// Over this unit's chunks. One that has no kept token is not read.
#[cube]
fn accumulate<F: Float, N: Size>(
    batch: &Batch<F, N>,
    row: &Row,
    result: &RowResult,
    drafter: &DraftProbabilities,
    draft: usize,
    point: u64,
) -> Cumulative {
    let config = comptime![batch.config];
    let mut sum = Cumulative { mass: 0, token: 0 };
    for visit in 0..visits(row, config) {
        let chunk = visited(row, visit, config);
        let is_kept = batch.chunk_max(row, chunk) >= rank_key(result.pivot);
        for run in range_stepped(0u32, select(is_kept, RUNS as u32, 0), LOADED_RUNS as u32) {
            let tokens = batch.scanned_runs(row, chunk, run, LOADED_RUNS);
            #[unroll]
            for position in 0..LOADED_RUNS * RUN {
                let token = min(tokens.id(position), batch.vocab - 1);
                let target = probability(row, result, key_of(tokens.bits[position]), token, false);
                let excess = target - drafter.at(draft, token);
                let mass = to_mass(select(excess > 0.0, min(excess, target), 0.0));
                sum.token = select(mass > 0 && sum.mass < point, token, sum.token);
                sum.mass += mass;
            }
        }
    }
    sum
}
