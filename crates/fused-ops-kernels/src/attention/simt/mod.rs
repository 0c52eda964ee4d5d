//! Attention without tensor cores, for any cache. A few lanes take a few tokens at a time, in f32.

mod online_softmax;

use super::{
    geometry::{Geometry, LoadPattern},
    indexing::{Task, group_lane, lane_group},
    kv_range::{KvRange, fetch},
    merge::Partials,
    paging::Paging,
    score::Scoring,
};
use crate::{
    common::view::Strided,
    kv_cache::store::{Fetched, StoreView},
};
use cubecl::prelude::*;
use online_softmax::OnlineSoftmax;

/// The whole cube must call.
#[cube]
#[allow(clippy::too_many_arguments, reason = "the kernel's own")]
pub fn attend_simt<F: Float, N: Size, W: Size>(
    queries: &Strided<F, N>,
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
    let (stride, lanes) = (comptime![geometry.stride()], comptime![geometry.lanes]);
    let pattern = comptime![LoadPattern {
        tokens: geometry.depth,
        spacing: geometry.lane_groups(),
        lanes,
        loads_per_head: geometry.loads_per_head()
    }];
    let (token, lane) = (lane_group(geometry), group_lane(geometry));

    let mut softmax = OnlineSoftmax::<N>::new::<F>(queries, task, geometry);
    if kv_range.start < kv_range.end {
        let mut fetched_keys = Fetched::<F, N, W>::new(comptime![pattern.loads()]);
        let mut fetched_values = Fetched::<F, N, W>::new(comptime![pattern.loads()]);
        let mut tokens = kv_range.tokens(paging, kv_range.start + token, pattern);
        fetch::<F, N, W>(keys, &tokens.starts, lane, &mut fetched_keys, pattern);
        fetch::<F, N, W>(values, &tokens.starts, lane, &mut fetched_values, pattern);
        // Software pipelining: the next keys load while these values are added, and the next values
        // while those keys are scored.
        for base in range_stepped(kv_range.start, kv_range.end, stride.runtime()) {
            let next = kv_range.tokens(paging, base + stride + token, pattern);
            let scores = softmax.scores::<F, W>(keys, &fetched_keys, &tokens.exist, scoring);
            // Without the branches, LLVM would sink each load to its use in the next iteration.
            let has_next = base + stride < kv_range.end;
            if has_next {
                fetch::<F, N, W>(keys, &next.starts, lane, &mut fetched_keys, pattern);
            }
            softmax.add::<F, W>(values, &fetched_values, &tokens.exist, &scores);
            if has_next {
                fetch::<F, N, W>(values, &next.starts, lane, &mut fetched_values, pattern);
            }
            #[unroll]
            for index in 0..comptime![geometry.depth] {
                tokens.exist[index] = next.exist[index];
            }
        }
        softmax.scale_sums(values.scale(comptime![geometry.converts]));
    }
    softmax.merge::<F>(output, partials, task);
}
