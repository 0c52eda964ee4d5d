//! Attention on tensor cores, for an FP8 cache, and on NVIDIA for one of 16-bit floats. A plane takes a
//! tile of tokens at a time.
//!
//! The cached values are the instruction's rows, and go from global memory straight to registers. Its columns
//! are a head tile, each head as a high and a low part that together keep an f32's precision: first the
//! queries, and then the softmax's weights.

mod hi_lo;
mod layout;
mod online_softmax;
mod queries;
mod tile;

use super::{
    geometry::{Geometry, TILE},
    indexing::{Task, lane_group},
    kv_range::KvRange,
    merge::{Partials, SharedPartials},
    paging::Paging,
    score::Scoring,
};
use crate::{common::view::Strided, kv_cache::store::StoreView};
use cubecl::prelude::*;
use online_softmax::{OnlineSoftmax, Values};
use queries::Queries;
use tile::Tile;

/// `N` is 4. The whole cube must call.
#[cube]
#[allow(clippy::too_many_arguments, reason = "the kernel's own")]
pub fn attend_on_tensor_cores<F: Float, N: Size, W: Size>(
    source: &Strided<F, N>,
    output: &mut Strided<F, N>,
    keys: &StoreView<F, N, W>,
    values: &StoreView<F, N, W>,
    partials: &mut Partials<N>,
    paging: &Paging,
    scoring: &Scoring,
    kv_range: &KvRange,
    task: &Task,
    #[comptime] geometry: Geometry,
) {
    let (stride, converts) = (comptime![geometry.stride()], comptime![geometry.converts]);
    let own = lane_group(geometry) * TILE + UNIT_POS as usize % TILE;
    let mut softmax = OnlineSoftmax::new(geometry);
    if kv_range.start < kv_range.end {
        let mut key_tile = Tile::<F, N, W>::of_keys(geometry);
        let mut value_tile = Tile::<F, N, W>::of_values(geometry);
        // Software pipelining: pages are looked up two iterations ahead, and tiles loaded one
        // ahead.
        let token = kv_range.token(
            paging,
            kv_range.start + own,
            kv_range.page(paging, kv_range.start + own),
        );
        let mut page = kv_range.page(paging, kv_range.start + stride + own);
        key_tile.load(keys, &token);
        value_tile.load(values, &token);
        let mut present = plane_ballot(token.exists).extract(0usize);
        let queries = Queries::new::<F, N>(source, task, keys.scale(converts), geometry);
        for base in range_stepped(kv_range.start, kv_range.end, stride.runtime()) {
            let next = kv_range.token(paging, base + stride + own, page);
            // Without the branches, LLVM would sink each load to its use in the next iteration.
            let has_next = base + stride < kv_range.end;
            let mut scores = queries.scores::<F, N, W>(&key_tile, present, scoring);
            if has_next {
                key_tile.load(keys, &next);
                page = kv_range.page(paging, base + 2 * stride + own);
            }
            value_tile.clear_missing(present);
            softmax.add(&Values::new::<F, N, W>(&value_tile.codes, geometry), &mut scores);
            // Clears all codes, or the old ones would stay live in case the load is skipped.
            value_tile.clear_missing(0u32);
            if has_next {
                value_tile.load(values, &next);
            }
            present = plane_ballot(next.exists).extract(0usize);
        }
    }
    let mut shared = SharedPartials::<N>::new(comptime![geometry.vectors], geometry);
    softmax.store_partials::<N>(&mut shared, values.scale(converts));
    shared.merge::<F>(output, partials, task, 0usize);
}
