//! Absorbed latent attention (MLA): one wide key for all heads, whose first columns are also the value. A
//! cube takes some heads of a query, and one KV range.

pub mod hopper;
pub mod tiles;

use super::{indexing::Task, kv_range::KvRange, merge::Partials, paging::Paging, split::Splitting};
use crate::common::{grid::grid_row, view::RowCoord};
use cubecl::prelude::*;

const VALUE_SIZE: usize = 512;
/// A KV range is a multiple of these many keys, as the partial results of 16 heads take as many bytes as 28 of
/// them.
pub const RANGE_KEYS: usize = 64;

/// For a cube of `heads` heads, on keys of `chunks`. It ends a cube that has no range. The whole cube must call.
#[cube]
fn open_task<N: Size>(
    partials: &mut Partials<N>,
    paging: &Paging,
    splitting: &Splitting,
    #[comptime] heads: usize,
    #[comptime] chunks: usize,
    #[comptime] lanes: u32,
) -> (Task, KvRange) {
    let range = grid_row();
    let split = splitting.find(paging, range, RANGE_KEYS, lanes);
    if split.count == 0 {
        terminate!();
    }
    if splitting.ranges > 0 && split.number == 0 && CUBE_POS_X == 0 && UNIT_POS == 0 {
        partials.set_ranges(split.item, range, split.count);
    }
    let first = RowCoord { token: split.item, head: CUBE_POS_X as usize * heads };
    (
        Task { first, range, is_whole: split.count == 1 },
        KvRange::new(paging, &split, 0, chunks.runtime(), RANGE_KEYS, lanes),
    )
}
