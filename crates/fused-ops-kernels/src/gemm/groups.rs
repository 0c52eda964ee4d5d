//! The grouped GEMM: each row of the output has its own group of the weights, such as an expert. A tile
//! has rows of one group, which it gathers as it loads them and scatters as it stores them.

use crate::{
    activation::Activation,
    common::{variant::Variant, view::whole_buffer},
};
use cubecl::{prelude::*, server::Handle};

/// In a [`TileTable`], in place of a group or a row.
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
    /// With one, the second half of a group's weights multiplies the activation of the first.
    pub gate: Option<Activation>,
}

/// For each tile its group, and then its rows. Only [`sort`](crate::experts::sort) makes one, which
/// keeps every entry in range or `NONE`.
pub struct TileTable {
    pub(crate) words: Handle,
    pub(crate) tiles: usize,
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
        )
    }

    /// Which of the options of [`Grouping`] it has, if there is one.
    pub(super) fn variant(groups: Option<&Self>) -> Variant {
        Variant::of([groups.is_some(), groups.is_some_and(|groups| groups.table.is_some())])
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
}

#[cube]
impl Grouping {
    /// It is [`NONE`] in a tile with no rows.
    pub fn group(&self, tile: usize, #[comptime] height: usize) -> u32 {
        let mut group = NONE.runtime();
        if tile < self.tiles {
            group = (tile / (self.tiles / self.count).max(1)) as u32;
            #[comptime]
            if let ComptimeOption::Some(table) = &self.table {
                group = table[tile * (height + 1)];
            }
        }
        group
    }

    /// The row of the output at `place` in a tile of `group`, or [`NONE`].
    pub fn row(&self, tile: usize, group: u32, place: usize, #[comptime] height: usize) -> u32 {
        let own = tile % (self.tiles / self.count).max(1) * height + place;
        let wanted = own * self.count + group as usize;
        let mut row = select(wanted < self.rows, wanted as u32, NONE);
        #[comptime]
        if let ComptimeOption::Some(table) = &self.table {
            row = table[tile * (height + 1) + 1 + place];
        }
        row
    }
}
