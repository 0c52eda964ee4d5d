//! Which rows a tile has, and which keys they see.

use crate::{
    attention::{
        paging::{Paging, Segment, Slot, Visible},
        search::{Piece, Search},
    },
    common::view::RowCoord,
};
use cubecl::prelude::*;

/// The most that one KV head can have, with `rows` rows of `sequences` in tiles of `height`.
pub fn most_tiles(rows: usize, sequences: usize, height: usize) -> usize {
    rows / height + sequences + 2
}

#[derive(CubeLaunch, CubeType)]
pub struct Grouping {
    /// The [`most_tiles`], which limits the work if the starts are out of order.
    tiles: usize,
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
    /// 0 in a tile past the last.
    pub rows: usize,
    pub kv_head: usize,
    /// Where its blocks start. They lie at multiples of their size, so a row's sums have the same order in
    /// any tile.
    pub start: usize,
    /// The keys that any row sees.
    first_key: usize,
    pub end: usize,
    /// Those that every row does.
    pub common_start: usize,
    pub common_end: usize,
    #[cube(comptime)]
    group: usize,
}

#[cube]
impl QueryTile {
    /// A sequence's last tiles see the most keys, so they come first. `search` must not have passed
    /// tile `number`. `shape` is its rows, and the keys of a block. The whole plane, of `lanes`, must call.
    pub fn find(
        paging: &Paging,
        grouping: &Grouping,
        search: &mut Search,
        number: usize,
        kv_head: usize,
        #[comptime] shape: [usize; 2],
        #[comptime] lanes: u32,
    ) -> QueryTile {
        let (height, keys) = (comptime![shape[0]], comptime![shape[1]]);
        let (group, mut piece) = (comptime![grouping.group], Piece::missing());
        while piece.count == 0 && search.first < paging.segments() && number < grouping.tiles {
            let own = paging.segment(search.own_item(lanes)).queries * group;
            search.step(own.div_ceil(height.runtime()) as u32, number as u32, &mut piece, lanes);
        }
        let segment = paging.segment(piece.item);
        let first_row = (max(piece.count, 1) - 1 - piece.number) * height;
        let rows =
            select(piece.count > 0, min(segment.queries * group - first_row, height.runtime()), 0);
        let first = paging.visible_to(&segment, first_row / group);
        let last = paging.visible_to(&segment, (first_row + max(rows, 1) - 1) / group);
        QueryTile {
            segment,
            first_row,
            rows,
            kv_head,
            start: first.start / keys * keys,
            first_key: first.start,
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

    /// The page of `key`. Outside the tile's keys it is out of range.
    pub fn page(&self, paging: &Paging, key: usize) -> u32 {
        let mut page = u32::MAX.runtime();
        if key >= self.first_key && key < self.end {
            page = paging.page(self.segment.sequence, key);
        }
        page
    }

    pub fn slot(&self, paging: &Paging, key: usize) -> Slot {
        paging.slot(self.page(paging, key), key)
    }
}
