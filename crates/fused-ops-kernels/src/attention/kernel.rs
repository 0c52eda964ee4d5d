use super::{merge::*, plan::Geometry, stream::*};
use crate::{heads::*, parts::grid::grid_row, rows::RowValues, store::cells::Cells};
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

#[derive(CubeLaunch, CubeType)]
pub struct Extent {
    sequences: usize,
    query_heads: usize,
    /// The query heads of a key head.
    group: usize,
    /// In a slot.
    vectors: usize,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn attend<F: Float, N: Size, W: Size>(
    queries: &Strided<F, N>,
    output: &mut Strided<F, N>,
    keys: &Cells<F, N, W>,
    values: &Cells<F, N, W>,
    parts: &mut Parts<N>,
    paging: &Paging,
    scoring: &Scoring,
    extent: &Extent,
    #[comptime] geometry: Geometry,
    #[define(F)] _dtype: ElemType,
) {
    let (depth, streams) = (comptime![geometry.depth], comptime![geometry.streams()]);
    let (stride, page_size) = (comptime![geometry.stride()], comptime![paging.page_size]);
    // Neighbouring cubes have the heads of the same tokens, which are neighbours in memory.
    let tiles = extent.query_heads / comptime![geometry.heads];
    let (tile, part) = (CUBE_POS_X as usize % tiles, CUBE_POS_X as usize / tiles);
    // A cube past the last sequence repeats it.
    let sequence = min(grid_row(), extent.sequences - 1);
    let first = Place { token: sequence, head: tile * comptime![geometry.heads] };
    let head_start = first.head / extent.group * comptime![geometry.vectors];

    let length = min(max(paging.lengths.at(sequence), 0) as u32, paging.capacity) as usize;
    let seen = min(length, paging.window as usize);
    let share = seen.div_ceil(parts.count * stride) * stride;
    let start = length - seen + part * share;
    let end = min(start + share, length);

    let mut stream = Stream::<N>::new::<F>(queries, first, geometry);
    for base in range_stepped(start, end, stride.runtime()) {
        let mut tokens = Tokens { starts: Array::new(depth), exist: Array::new(depth) };
        #[unroll]
        for index in 0..depth {
            let wanted = base + UNIT_POS as usize / comptime![geometry.lanes] + index * streams;
            let token = min(wanted, end - 1);
            // A negative id becomes too large.
            let page =
                u32::reinterpret(paging.table[sequence * paging.table_stride + token / page_size]);
            let slot =
                select(page < paging.pages, page, 0) as usize * page_size + token % page_size;
            tokens.starts[index] = slot * extent.vectors + head_start;
            tokens.exist[index] = wanted < end && page < paging.pages;
        }
        stream.take::<F, W>(keys, values, &tokens, scoring);
    }
    merge_streams::<F, N>(
        &stream,
        output,
        parts,
        first,
        first.token * extent.query_heads,
        part,
        geometry,
    );
}
