//! Reads logits, with the grammar applied and the adjusted tokens left out.
//!
//! A *chunk* is the 32 tokens that one unit loads: 8 runs of 4, interleaved with those of 15
//! neighbours so that loads coalesce. No plan, stride or dtype changes which tokens they are.

use super::{batch::*, rank::value_of};
use crate::common::{cast::to_f32, weight::NEG_INFINITY_BITS};
use cubecl::prelude::*;

/// The adjacent tokens of a run, and so the widest vector.
pub const RUN: usize = 4;
pub const RUNS: usize = 8;
pub const CHUNK: usize = RUN * RUNS;
const NEIGHBOURS: u32 = 16;
const RUN_STRIDE: u32 = NEIGHBOURS * RUN as u32;
const TILE: u32 = NEIGHBOURS * CHUNK as u32;

pub fn dense_chunks(vocab: usize) -> usize {
    vocab.div_ceil(TILE as usize) * NEIGHBOURS as usize
}

#[cube]
pub fn first_token(chunk: u32) -> u32 {
    chunk / NEIGHBOURS * TILE + chunk % NEIGHBOURS * RUN as u32
}

/// How far a chunk's token number `position` is from its first.
#[cube]
pub fn token_offset(position: usize) -> u32 {
    (position / RUN) as u32 * RUN_STRIDE + (position % RUN) as u32
}

/// Tokens as f32 bits. One that is past the row or left out is -inf.
#[derive(CubeType)]
pub struct Tokens {
    pub bits: Array<u32>,
    pub first: u32,
}

#[cube]
impl Tokens {
    pub fn id(&self, position: usize) -> u32 {
        self.first + token_offset(position)
    }
}

#[cube]
impl<F: Float, N: Size> Batch<F, N> {
    /// The vector that holds `token`, or the row's last.
    pub fn logits_at(&self, row: &Row, token: u32) -> Vector<F, N> {
        let vector = min(token, self.vocab - 1) / N::value() as u32;
        self.logits[row.index * self.logits_stride + vector as usize]
    }

    pub fn raw_logit(&self, row: &Row, token: u32) -> f32 {
        let vector = to_f32::<F, N>(self.logits_at(row, token));
        let mut value = vector.extract(0usize);
        #[unroll]
        for lane in 1..N::value() {
            value = select(token as usize % N::value() == lane, vector.extract(lane), value);
        }
        value
    }

    /// The grammar's word for `token`, which is in the vocabulary.
    pub fn grammar_word(&self, row: &Row, token: u32) -> u32 {
        #[comptime]
        match &self.grammar {
            ComptimeOption::Some(grammar) => {
                grammar.words[row.index * grammar.stride + (token / 32) as usize]
            }
            ComptimeOption::None => u32::MAX.runtime(),
        }
    }

    /// Whether a grammar or a slot may leave tokens out.
    pub fn has_bitmaps(&self) -> comptime_type!(bool) {
        #[comptime]
        match &self.slots {
            ComptimeOption::Some(slots) => comptime![slots.has_entries || self.grammar.is_some()],
            ComptimeOption::None => comptime![self.grammar.is_some()],
        }
    }

    /// `runs` runs from `first`, a multiple of [`RUN`].
    pub fn runs(&self, row: &Row, first: u32, #[comptime] runs: usize) -> Tokens {
        let lanes = N::value();
        let mut bits = Array::<u32>::new(comptime![runs * RUN]);
        #[unroll]
        for run in 0..runs {
            let token = first + token_offset(run * RUN);
            let inside = min(token, self.vocab - 1);
            let mut open = self.grammar_word(row, inside);
            #[comptime]
            if let ComptimeOption::Some(slots) = &self.slots {
                open &= !slots.adjusted_word(&row.slot, inside);
            }
            if comptime![self.config.unmodified] {
                open = select(row.is_unmodified, u32::MAX, open);
            }
            #[unroll]
            for vector in 0..comptime![RUN / lanes] {
                let offset = (vector * lanes) as u32;
                let loaded = to_f32::<F, N>(self.logits_at(row, token + offset));
                #[unroll]
                for lane in 0..lanes {
                    let closed = (!open >> (first % 32)) & (1u32 << (offset + lane as u32)) != 0;
                    let value = u32::reinterpret(loaded.extract(lane));
                    bits[run * RUN + vector * lanes + lane] =
                        select(closed, NEG_INFINITY_BITS, value);
                }
            }
        }
        if first + token_offset(comptime![runs * RUN - 1].runtime()) >= self.vocab {
            #[unroll]
            for position in 0..comptime![runs * RUN] {
                let inside = first + token_offset(position) < self.vocab;
                bits[position] = select(inside, bits[position], NEG_INFINITY_BITS);
            }
        }
        Tokens { bits, first }
    }

    /// `runs` runs of any scanned chunk, from its run number `run`. An adjusted token is the
    /// start of its chunk's first run.
    pub fn scanned_runs(&self, row: &Row, chunk: u32, run: u32, #[comptime] runs: usize) -> Tokens {
        let mut tokens = self.runs(row, first_token(chunk) + run * RUN_STRIDE, runs);
        if comptime![self.slots.is_some()] {
            // Such a chunk starts past the row, so all the rest of it is -inf already.
            if chunk >= self.dense_chunks && run == 0 {
                tokens.bits[0] = u32::reinterpret(value_of(self.chunk_max(row, chunk)));
                tokens.first = self.chunk_token(row, chunk);
            }
        }
        tokens
    }
}
