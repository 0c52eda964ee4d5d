//! Where each sequence's queries and cached tokens are.

use crate::common::{
    dependent_launch::{peek, prefetch_word},
    grid::grid_item,
    per_row::RowValues,
    variant::Variant,
};
use cubecl::prelude::*;

/// In a line of the L2 cache.
const LINE_WORDS: usize = 32;

/// Which tokens are attended to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Context {
    /// A sequence's cached ones, up to each query's own.
    Cached,
    /// Those before its first query.
    Prefix,
    /// Those of its queries, up to each one's own. The stores have a row for each query, and the table
    /// and the lengths are not read.
    Queries,
}

#[derive(CubeLaunch, CubeType)]
pub struct Paging {
    table: Box<[i32]>,
    lengths: RowValues<i32>,
    /// Each sequence's first query, and then the end of the last. Without them each has one.
    starts: ComptimeOption<RowValues<i32>>,
    sequences: usize,
    /// The queries of all sequences, in tokens.
    pub tokens: usize,
    table_stride: usize,
    /// The tokens that a row of the table has room for.
    capacity: u32,
    window: u32,
    /// In the cache.
    pages: u32,
    #[cube(comptime)]
    page_size: usize,
    #[cube(comptime)]
    context: Context,
    #[cube(comptime)]
    _variant: Variant,
}

/// The cached tokens that a query sees.
#[derive(CubeType)]
pub struct Visible {
    pub sequence: usize,
    pub start: usize,
    pub end: usize,
}

/// A run of queries. The tokens before the first sequence's and after the last one's are segments too,
/// with nothing cached.
#[derive(CubeType)]
pub struct Segment {
    pub sequence: usize,
    pub first: usize,
    pub queries: usize,
    length: usize,
}

#[derive(CubeType)]
pub struct Slot {
    /// One that does not exist is the cache's first.
    pub number: usize,
    pub exists: bool,
}

#[cube]
impl Paging {
    /// Each layer's weights push the lengths and the table out of the L2 cache, and every load waits for them. So
    /// the first cubes ask for them before an earlier kernel has ended.
    pub fn prefetch(&self) {
        if CUBE_POS_X == 0 && comptime![self.context != Context::Queries].runtime() {
            let word = grid_item() * LINE_WORDS;
            self.lengths.prefetch(word, self.sequences);
            prefetch_word::<i32>(
                &self.table,
                word,
                (self.sequences - 1) * self.table_stride
                    + self.capacity as usize / comptime![self.page_size],
            );
        }
    }

    /// The first slot and the length of a `run` of at most `most` tokens. The sequences take turns at runs, each from
    /// its newest token back. It [`peek`]s, so they may be any slots of the cache.
    pub fn likely_slots(&self, run: usize, #[comptime] most: usize) -> (usize, usize) {
        let (sequence, skipped) = (run % self.sequences, run / self.sequences * most);
        let length = min(self.lengths.peek(sequence), self.capacity) as usize;
        let mut first = 0usize;
        let mut count = 0usize;
        if skipped < min(length, self.window as usize) {
            let (last, page_size) = (length - 1 - skipped, comptime![self.page_size]);
            let token = last - last % page_size % most;
            let page = peek::<i32>(&self.table, sequence * self.table_stride + token / page_size);
            let slot = self.slot(page, token);
            first = slot.number;
            count = select(slot.exists, min(page_size - token % page_size, most.runtime()), 0);
        }
        (first, count)
    }

    /// For the query of `token`.
    pub fn visible(&self, token: usize) -> Visible {
        if comptime![self.starts.is_some()] {
            let segment = self.segment(self.segment_of(token));
            self.visible_to(&segment, token - min(segment.first, token))
        } else {
            self.within_window(token, self.length(token), 1)
        }
    }

    /// For a segment's query number `query`. Its queries are its sequence's last tokens.
    pub fn visible_to(&self, segment: &Segment, query: usize) -> Visible {
        let later = segment.queries - min(query + 1, segment.queries);
        let end = segment.length - min(later, segment.length);
        self.within_window(segment.sequence, end, segment.queries - later)
    }

    pub fn segments(&self) -> usize {
        self.sequences + 2
    }

    pub fn segment(&self, number: usize) -> Segment {
        let (first, sequence) = (self.boundary(number), min(max(number, 1), self.sequences) - 1);
        let length = select(number == sequence + 1, self.length(sequence), 0);
        Segment { sequence, first, queries: max(self.boundary(number + 1), first) - first, length }
    }

    /// The page of a sequence's `token`, which the table has room for.
    pub fn page(&self, sequence: usize, token: usize) -> u32 {
        if comptime![self.context == Context::Queries] {
            (self.boundary(sequence + 1) + token) as u32
        } else {
            // A negative id becomes too large.
            u32::reinterpret(
                self.table[sequence * self.table_stride + token / comptime![self.page_size]],
            )
        }
    }

    pub fn slot(&self, page: u32, token: usize) -> Slot {
        let (page_size, exists) = (comptime![self.page_size], page < self.pages);
        Slot { number: select(exists, page as usize * page_size + token % page_size, 0), exists }
    }

    fn segment_of(&self, token: usize) -> usize {
        let (mut low, mut high) = (0usize, self.segments());
        while high - low > 1 {
            let middle = (low + high) / 2;
            let is_past = self.boundary(middle) > token;
            low = select(is_past, low, middle);
            high = select(is_past, middle, high);
        }
        low
    }

    fn length(&self, sequence: usize) -> usize {
        if comptime![self.context == Context::Queries] {
            let first = self.boundary(sequence + 1);
            max(self.boundary(sequence + 2), first) - first
        } else {
            min(max(self.lengths.at(sequence), 0) as u32, self.capacity) as usize
        }
    }

    /// The last `queries` of the tokens before `end` are those of queries.
    fn within_window(&self, sequence: usize, end: usize, queries: usize) -> Visible {
        let start = end - min(end, self.window as usize);
        if comptime![self.context == Context::Prefix] {
            let prefix = end - min(end, queries);
            Visible { sequence, start: min(start, prefix), end: prefix }
        } else {
            Visible { sequence, start, end }
        }
    }

    /// A segment's first token.
    fn boundary(&self, number: usize) -> usize {
        let mut token = select(number == 0, 0, self.tokens);
        #[comptime]
        if let ComptimeOption::Some(starts) = &self.starts {
            if number > 0 && number <= self.sequences + 1 {
                token = min(max(starts.at(number - 1), 0) as usize, self.tokens);
            }
        }
        token
    }
}
