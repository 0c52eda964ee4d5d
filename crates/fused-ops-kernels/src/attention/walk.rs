//! A stream's way through its tokens, and their loads.

use super::plan::Geometry;
use crate::{
    rows::RowValues,
    store::cells::{Cells, Fetched},
};
use cubecl::prelude::*;

/// Where each sequence's tokens are.
#[derive(CubeLaunch, CubeType)]
pub struct Paging {
    table: Box<[i32]>,
    lengths: RowValues<i32>,
    table_stride: usize,
    /// The tokens that a row of the table has room for.
    capacity: u32,
    window: u32,
    /// In the cache.
    pages: u32,
    #[cube(comptime)]
    page_size: usize,
}

/// The part of a sequence that a cube takes.
#[derive(CubeType)]
pub struct Walk {
    pub start: usize,
    pub end: usize,
    /// Where the sequence's row of the table starts.
    row: usize,
    /// In a slot.
    vectors: usize,
    /// The key head's first vector in a slot.
    head_start: usize,
    #[cube(comptime)]
    geometry: Geometry,
}

/// The tokens that a stream takes at once.
#[derive(CubeType)]
pub struct Tokens {
    /// Where each one's head starts in a store. Those that do not exist point at a slot that does.
    starts: Array<usize>,
    pub exist: Array<bool>,
    #[cube(comptime)]
    geometry: Geometry,
}

/// The lane's vector of a head in `turn`. Lanes past the end repeat the last.
#[cube]
pub fn own_vector(#[comptime] turn: usize, #[comptime] geometry: Geometry) -> usize {
    let vector = UNIT_POS as usize % comptime![geometry.lanes] + comptime![turn * geometry.lanes];
    min(vector, comptime![geometry.vectors - 1].runtime())
}

#[cube]
impl Walk {
    /// `vectors` are those of a slot.
    pub fn new(
        paging: &Paging,
        sequence: usize,
        part: usize,
        parts: usize,
        key_head: usize,
        vectors: usize,
        #[comptime] geometry: Geometry,
    ) -> Walk {
        let stride = comptime![geometry.stride()];
        let length = min(max(paging.lengths.at(sequence), 0) as u32, paging.capacity) as usize;
        let seen = min(length, paging.window as usize);
        let share = seen.div_ceil(parts * stride) * stride;
        let start = length - seen + part * share;
        Walk {
            start,
            end: min(start + share, length),
            row: sequence * paging.table_stride,
            vectors,
            head_start: key_head * comptime![geometry.vectors],
            geometry,
        }
    }

    /// The stream's share of the cube's tokens from `base` on. The walk must not be empty.
    pub fn tokens(&self, paging: &Paging, base: usize) -> Tokens {
        let (geometry, page_size) = (comptime![self.geometry], comptime![paging.page_size]);
        let (depth, streams) = (comptime![geometry.depth], comptime![geometry.streams()]);
        let mut tokens = Tokens { starts: Array::new(depth), exist: Array::new(depth), geometry };
        #[unroll]
        for index in 0..depth {
            let wanted = base + UNIT_POS as usize / comptime![geometry.lanes] + index * streams;
            let token = min(wanted, self.end - 1);
            // A negative id becomes too large.
            let page = u32::reinterpret(paging.table[self.row + token / page_size]);
            let slot =
                select(page < paging.pages, page, 0) as usize * page_size + token % page_size;
            tokens.starts[index] = slot * self.vectors + self.head_start;
            tokens.exist[index] = wanted < self.end && page < paging.pages;
        }
        tokens
    }
}

#[cube]
impl Tokens {
    /// Loads the lane's vectors of them, as `[token, turn]`.
    pub fn fetch<F: Float, N: Size, W: Size>(
        &self,
        cells: &Cells<F, N, W>,
        fetched: &mut Fetched<F, N, W>,
    ) {
        let geometry = comptime![self.geometry];
        let turns = comptime![geometry.turns()];
        #[unroll]
        for place in 0..comptime![geometry.cells()] {
            let cell = self.starts[place / turns] + own_vector(comptime![place % turns], geometry);
            cells.fetch(cell, fetched, place);
        }
    }
}
