use super::{merge::*, plan::Geometry, stream::*, walk::*};
use crate::{
    heads::*,
    parts::grid::grid_row,
    store::cells::{Cells, Fetched},
};
use cubecl::prelude::*;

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
    let (stride, depth) = (comptime![geometry.stride()], comptime![geometry.depth]);
    // Neighbouring cubes have the heads of the same tokens, which are neighbours in memory.
    let tiles = extent.query_heads / comptime![geometry.heads];
    let (tile, part) = (CUBE_POS_X as usize % tiles, CUBE_POS_X as usize / tiles);
    // A cube past the last sequence repeats it.
    let sequence = min(grid_row(), extent.sequences - 1);
    let first = Place { token: sequence, head: tile * comptime![geometry.heads] };
    let key_head = first.head / extent.group;
    let walk = Walk::new(paging, sequence, part, parts.count, key_head, extent.vectors, geometry);

    let mut stream = Stream::<N>::new::<F>(queries, first, geometry);
    if walk.start < walk.end {
        let mut held_keys = Fetched::<F, N, W>::new(comptime![geometry.cells()]);
        let mut held_values = Fetched::<F, N, W>::new(comptime![geometry.cells()]);
        let mut tokens = walk.tokens(paging, walk.start);
        tokens.fetch::<F, N, W>(keys, &mut held_keys);
        tokens.fetch::<F, N, W>(values, &mut held_values);
        // The next keys load while these values are added, and the next values while those keys are
        // scored.
        for base in range_stepped(walk.start, walk.end, stride.runtime()) {
            let next = walk.tokens(paging, base + stride);
            let scores = stream.scores::<F, W>(keys, &held_keys, &tokens.exist, scoring);
            next.fetch::<F, N, W>(keys, &mut held_keys);
            stream.add::<F, W>(values, &held_values, &tokens.exist, &scores);
            next.fetch::<F, N, W>(values, &mut held_values);
            #[unroll]
            for token in 0..depth {
                tokens.exist[token] = next.exist[token];
            }
        }
        stream.scale_sums(values.scale(comptime![geometry.converts]));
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
