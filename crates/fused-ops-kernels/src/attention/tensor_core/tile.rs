//! A plane's tile of tokens. Each lane looks up one token's slot, and shuffles it to the others.

use super::layout::{first_value_token, key_pattern, value_pattern};
use crate::{
    attention::{
        geometry::{Geometry, LoadPattern},
        kv_range::{Token, fetch},
    },
    common::{
        assembly::opaque,
        mma::{line, part},
    },
    kv_cache::store::{Fetched, StoreView},
};
use cubecl::prelude::*;

/// A lane's share of a tile of keys or of values, as they are stored.
#[derive(CubeType)]
pub struct Tile<F: Float, N: Size, W: Size> {
    /// `[token, load]`.
    pub codes: Fetched<F, N, W>,
    /// The first of the lane's tokens.
    first: usize,
    /// Among those that share a head.
    lane: usize,
    #[cube(comptime)]
    pattern: LoadPattern,
}

#[cube]
impl<F: Float, N: Size, W: Size> Tile<F, N, W> {
    pub fn of_keys(#[comptime] geometry: Geometry) -> Tile<F, N, W> {
        let (mma, pattern) = (comptime![geometry.instruction()], comptime![key_pattern(geometry)]);
        let codes = Fetched::<F, N, W>::new(comptime![pattern.loads()]);
        Tile::<F, N, W> { codes, first: line(mma), lane: part(mma), pattern }
    }

    pub fn of_values(#[comptime] geometry: Geometry) -> Tile<F, N, W> {
        let (mma, pattern) =
            (comptime![geometry.instruction()], comptime![value_pattern(geometry)]);
        let codes = Fetched::<F, N, W>::new(comptime![pattern.loads()]);
        Tile::<F, N, W> { codes, first: first_value_token(mma), lane: line(mma), pattern }
    }

    /// `own` is the token that this lane looked up. The whole plane must call.
    pub fn load(&mut self, store: &StoreView<F, N, W>, own: &Token) {
        let pattern = comptime![self.pattern];
        let first = opaque(self.first as u32);
        let mut starts = Array::<usize>::new(comptime![pattern.tokens]);
        #[unroll]
        for index in 0..comptime![pattern.tokens] {
            starts[index] =
                plane_shuffle(own.start, first + comptime![(index * pattern.spacing) as u32]);
        }
        fetch::<F, N, W>(store, &starts, self.lane, &mut self.codes, pattern);
    }

    /// Zeroes the tokens that are not `present`. A weight of 0 is not enough, as another sequence's
    /// slot may hold NaN.
    pub fn clear_missing(&mut self, present: u32) {
        let per_token = comptime![self.pattern.loads_per_token()];
        if present != u32::MAX {
            let own = from_token(self.first, present);
            #[unroll]
            for register in 0..comptime![self.pattern.loads()] {
                if (own >> comptime![(register / per_token * self.pattern.spacing) as u32]) & 1 == 0
                {
                    self.codes.clear_words(register);
                }
            }
        }
    }
}

/// `present` has a bit for each of the tile's tokens. This has those from `first` on.
#[cube]
pub fn from_token(first: usize, present: u32) -> u32 {
    opaque(present >> first as u32)
}
