//! The grouped GEMM: each row of the output has its own group of the weights, such as an expert. A tile
//! has rows of one group, which it gathers as it loads them and scatters as it stores them.

use crate::common::{dependent_launch::peek, variant::Variant, view::whole_buffer};
use cubecl::{prelude::*, server::Handle};

/// In place of a group or a row.
pub const NONE: u32 = u32::MAX;

/// How the weights' rows are grouped.
#[derive(Clone, Copy)]
pub struct Groups<'a> {
    /// Each has as many rows of the weights, the last of which may be padding.
    pub count: usize,
    /// The columns of the output.
    pub outputs: usize,
    /// Of the output. As many adjacent ones share each row of the activations.
    pub rows: usize,
    /// Without one, row `r` is in group `r % count`.
    pub table: Option<&'a TileTable>,
}

/// Each tile's group and rows. Only [`sort`](crate::experts::sort) makes one.
pub struct TileTable {
    pub(crate) words: Handle,
    pub(crate) tiles: usize,
    /// The words have for each tile its group and then its rows, all in range or `NONE`, and the empty tiles
    /// come last. Otherwise each row has a tile, and the words are their groups, which may be any numbers.
    pub(crate) is_sorted: bool,
    /// The groups, the rows, and the rows of a tile.
    pub(crate) sizes: [usize; 3],
}

impl Groups<'_> {
    /// Of `height` rows each.
    pub(super) fn tiles(&self, height: usize) -> usize {
        let Some(table) = self.table else {
            assert!(self.rows.is_multiple_of(self.count), "the groups have unequal rows");
            return self.count * (self.rows / self.count).div_ceil(height);
        };
        assert_eq!(table.sizes, [self.count, self.rows, height], "a table for another GEMM");
        table.tiles
    }

    /// The operands have these rows.
    pub(super) fn arg(&self, [activations, weights]: [usize; 2], height: usize) -> GroupingLaunch {
        assert!(self.rows.is_multiple_of(activations), "the activations have unequal rows");
        GroupingLaunch::new(
            self.table.map(|table| whole_buffer(&table.words, size_of::<u32>())).into(),
            self.count,
            self.rows,
            self.tiles(height),
            self.rows / activations,
            weights / self.count,
            self.is_sorted(),
        )
    }

    /// Which of the options of [`Grouping`] it has, if there is one.
    pub(super) fn variant(groups: Option<&Self>) -> Variant {
        let has_table = groups.is_some_and(|groups| groups.table.is_some());
        Variant::of([groups.is_some(), has_table, groups.is_some_and(Self::is_sorted)])
    }

    fn is_sorted(&self) -> bool {
        self.table.is_some_and(|table| table.is_sorted)
    }
}

/// [`Groups`] in a kernel.
#[derive(CubeLaunch, CubeType)]
pub struct Grouping {
    table: ComptimeOption<Box<[u32]>>,
    count: usize,
    rows: usize,
    tiles: usize,
    pub rows_per_input: usize,
    /// Of each group.
    pub weight_rows: usize,
    #[cube(comptime)]
    is_sorted: bool,
}

#[cube]
impl Grouping {
    /// It is [`NONE`] in a tile with no rows, or past the last.
    pub fn group(&self, tile: usize, #[comptime] height: usize) -> u32 {
        self.read_group(tile, height, false)
    }

    /// The same while the table may be unwritten, so it may be any group.
    pub fn likely_group(&self, tile: usize, #[comptime] height: usize) -> u32 {
        self.read_group(tile, height, true)
    }

    fn read_group(&self, tile: usize, #[comptime] height: usize, #[comptime] peeks: bool) -> u32 {
        let mut group = (tile / (self.tiles / self.count).max(1)) as u32;
        #[comptime]
        if let ComptimeOption::Some(table) = &self.table {
            let stride = comptime![if self.is_sorted { height + 1 } else { 1 }];
            let index = min(tile, self.tiles - 1) * stride;
            group = if peeks { peek::<u32>(table, index) } else { table[index] };
        }
        select(tile < self.tiles && group < self.count as u32, group, NONE)
    }

    /// Whether no later tile has rows, given this one's group.
    pub fn is_end(&self, group: u32) -> bool {
        comptime![self.is_sorted].runtime() && group == NONE
    }

    /// The row of the output at `place` in a tile, or [`NONE`] past its last. It means nothing in a tile with
    /// no group.
    pub fn row(&self, tile: usize, place: usize, #[comptime] height: usize) -> u32 {
        let each = (self.tiles / self.count).max(1);
        let wanted = (tile % each * height + place) * self.count + tile / each;
        let mut row = select(wanted < self.rows, wanted as u32, NONE);
        #[comptime]
        if let ComptimeOption::Some(table) = &self.table {
            row = if comptime![self.is_sorted] {
                table[min(tile, self.tiles - 1) * (height + 1) + 1 + place]
            } else {
                select(place == 0, tile as u32, NONE)
            };
        }
        row
    }
}
