//! Split-K by the sequences' lengths, which only the device knows. Each query gets KV ranges in
//! proportion to what it sees.

use super::{
    paging::Paging,
    search::{Piece, Search},
};
use crate::common::reduce::group_prefix_sum;
use cubecl::prelude::*;

/// A longer query counts as this many strides, so that their sum has 32 bits.
const MOST_STRIDES: usize = 1 << 21;
/// Each plane reads the lengths of all, so more queries than this are split only for batch invariance.
pub const MOST_SPLIT_QUERIES: usize = 1024;

#[derive(CubeLaunch, CubeType)]
pub struct Splitting {
    /// About how many ranges there are to be, or 0 for one a query. There are at most as many more as
    /// there are queries.
    pub ranges: u32,
    /// The fewest strides that are worth a range.
    least: u32,
    /// Unless it is 0, a query has a range for each `least` strides, up to this many, whatever the others
    /// have.
    most_fixed: u32,
}

#[cube]
fn strides(paging: &Paging, token: usize, #[comptime] stride: usize) -> u32 {
    let visible = paging.visible(token);
    min((visible.end - visible.start).div_ceil(stride.runtime()), MOST_STRIDES) as u32
}

#[cube]
impl Splitting {
    /// The query that has `range`, if any. Groups of `lanes` share the search. The whole plane must
    /// call.
    pub fn find(
        &self,
        paging: &Paging,
        range: usize,
        #[comptime] stride: usize,
        #[comptime] lanes: u32,
    ) -> Piece {
        let mut piece = Piece::missing();
        if self.ranges == 0 {
            piece.item = range;
            piece.count = usize::cast_from(range < paging.tokens);
        } else {
            let (mut search, mut own_strides) = (Search::start(), 0u32);
            let step = comptime![lanes as usize].runtime();
            for token in range_stepped(search.own_item(lanes), paging.tokens, step) {
                own_strides += strides(paging, token, stride);
            }
            let (_, total) = group_prefix_sum(own_strides, lanes);
            let is_fixed = self.most_fixed > 0;
            let each = max(select(is_fixed, 0, total.div_ceil(self.ranges)), self.least);
            let most = select(is_fixed, self.most_fixed, u32::MAX);
            while piece.count == 0 && search.first < paging.tokens {
                let token = search.own_item(lanes);
                let own = strides(paging, min(token, paging.tokens - 1), stride);
                let count = select(token < paging.tokens, min(max(own.div_ceil(each), 1), most), 0);
                search.step(count, range as u32, &mut piece, lanes);
            }
        }
        piece
    }
}
