//! Split-K by the sequences' lengths, which only the device knows. Each query gets KV ranges in
//! proportion to what it sees, and every plane works that out for itself.

use super::paging::Paging;
use crate::common::reduce::{group_max, group_prefix_sum};
use cubecl::prelude::*;

/// A longer query counts as this many strides, so that their sum has 32 bits.
const MOST_STRIDES: usize = 1 << 21;
/// Each plane reads the lengths of all, so more queries than this are not split.
pub const MOST_SPLIT_QUERIES: usize = 1024;

#[derive(CubeLaunch, CubeType)]
pub struct Splitting {
    /// About how many ranges there are to be, or 0 for one a query. There are at most as many more as
    /// there are queries.
    pub ranges: u32,
    /// The fewest strides that are worth a range.
    least: u32,
}

/// One of a query's ranges.
#[derive(CubeType, CubeTypeMut)]
pub struct Split {
    /// Past the last, if there is no such range.
    pub token: usize,
    pub number: usize,
    pub count: usize,
}

#[cube]
fn strides(paging: &Paging, token: usize, #[comptime] stride: usize) -> u32 {
    let visible = paging.visible(token);
    min((visible.end - visible.start).div_ceil(stride.runtime()), MOST_STRIDES) as u32
}

#[cube]
impl Splitting {
    /// Ranges are numbered through the queries. Groups of `lanes` share the search. The whole plane
    /// must call.
    pub fn find(
        &self,
        paging: &Paging,
        range: usize,
        #[comptime] stride: usize,
        #[comptime] lanes: u32,
    ) -> Split {
        let mut split = Split { token: 0, number: 0, count: 1 };
        split.token = range;
        if self.ranges > 0 {
            let run = paging.tokens.div_ceil(comptime![lanes as usize].runtime());
            let first = (UNIT_POS % lanes) as usize * run;
            let end = min(first + run, paging.tokens);
            let mut own_strides = 0u32;
            for token in first..end {
                own_strides += strides(paging, token, stride);
            }
            let (_, total) = group_prefix_sum(own_strides, lanes);
            let each = max(total.div_ceil(self.ranges), self.least);
            let mut own_ranges = 0u32;
            for token in first..end {
                own_ranges += max(strides(paging, token, stride).div_ceil(each), 1);
            }

            let (earlier, _) = group_prefix_sum(own_ranges, lanes);
            // The token counts from 1, and is 0 in the lanes that lack the range.
            let (mut before, mut found) = (earlier, Vector::<u32, Const<4>>::new(0u32));
            for token in first..end {
                let count = max(strides(paging, token, stride).div_ceil(each), 1);
                if range as u32 >= before && (range as u32) < before + count {
                    found.insert(0usize, token as u32 + 1);
                    found.insert(1usize, range as u32 - before);
                    found.insert(2usize, count);
                }
                before += count;
            }
            let token = group_max::<u32>(found.extract(0usize), lanes) as usize;
            split.token = select(token == 0, paging.tokens, max(token, 1) - 1);
            split.number = group_max::<u32>(found.extract(1usize), lanes) as usize;
            split.count = group_max::<u32>(found.extract(2usize), lanes) as usize;
        }
        split
    }
}
