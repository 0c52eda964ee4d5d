//! Which rows a tile has, and which keys they see. No kernel knows in advance how many tiles a
//! sequence needs, so each gets one to spare.

use crate::{
    attention::paging::{Paging, Segment, Slot, Visible},
    common::view::RowCoord,
};
use cubecl::prelude::*;

/// For one KV head, with `rows` rows of `sequences` in tiles of `height`.
pub fn tile_count(rows: usize, sequences: usize, height: usize) -> usize {
    rows / height + sequences + 2
}

#[derive(CubeLaunch, CubeType)]
pub struct Grouping {
    /// The [`tile_count`].
    pub tiles: usize,
    pub kv_heads: usize,
    /// The query heads of a KV head.
    #[cube(comptime)]
    group: usize,
}

#[derive(CubeType)]
pub struct QueryTile {
    segment: Segment,
    /// Among the segment's.
    first_row: usize,
    /// 0 in a spare tile.
    pub rows: usize,
    pub kv_head: usize,
    /// The keys that any row sees.
    pub start: usize,
    pub end: usize,
    /// Those that every row does.
    pub common_start: usize,
    pub common_end: usize,
    #[cube(comptime)]
    group: usize,
}

#[cube]
impl QueryTile {
    /// A sequence's last tiles see the most keys, so they come first.
    pub fn new(
        paging: &Paging,
        grouping: &Grouping,
        number: usize,
        kv_head: usize,
        #[comptime] height: usize,
    ) -> QueryTile {
        let (group, place) = (comptime![grouping.group], grouping.tiles - 1 - number);
        let found = paging.find_segment(place, group, height, true);
        let segment = paging.segment(found);
        let first_row =
            (place - min(paging.first_place(found, group, height, true), place)) * height;
        let rows = min(max(segment.queries * group, first_row) - first_row, height.runtime());
        let first = paging.visible_to(&segment, first_row / group);
        let last = paging.visible_to(&segment, (first_row + max(rows, 1) - 1) / group);
        QueryTile {
            segment,
            first_row,
            rows,
            kv_head,
            start: first.start,
            end: last.end,
            common_start: last.start,
            common_end: first.end,
            group,
        }
    }

    /// At least one, so that rows with no keys are written too.
    pub fn blocks(&self, #[comptime] keys: usize) -> usize {
        max((self.end - self.start).div_ceil(keys.runtime()), 1)
    }

    /// Rows past the last repeat it, here and in [`visible`](Self::visible).
    pub fn coord(&self, row: usize) -> RowCoord {
        let (group, row) = (comptime![self.group], self.first_row + min(row, self.rows - 1));
        RowCoord {
            token: self.segment.first + row / group,
            head: self.kv_head * group + row % group,
        }
    }

    pub fn visible(&self, paging: &Paging, row: usize) -> Visible {
        paging.visible_to(
            &self.segment,
            (self.first_row + min(row, self.rows - 1)) / comptime![self.group],
        )
    }

    /// The page of `key`. Past the tile's keys it is out of range.
    pub fn page(&self, paging: &Paging, key: usize) -> u32 {
        let mut page = u32::MAX.runtime();
        if key < self.end {
            page = paging.page(self.segment.sequence, key);
        }
        page
    }

    pub fn slot(&self, paging: &Paging, key: usize) -> Slot {
        paging.slot(self.page(paging, key), key)
    }
}
