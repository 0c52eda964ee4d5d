//! Brings some of the cached tokens into the L2 cache while an earlier kernel ends. Memory is idle then, and any
//! token will do, as each is read once.

use super::{Attention, Context, paging::Paging};
use crate::{
    common::{
        assembly::{eviction_policy, has_ptx},
        blocks::CHUNK,
        dependent_launch::prefetch,
        grid::grid_row,
    },
    kv_cache::store::StoreView,
};
use cubecl::prelude::*;

/// For each processor. An H200 reads that much during the launch that writes the cache.
const PREFETCHED_BYTES: usize = 48 << 10;
/// The most slots that one request asks for.
const RUN_SLOTS: usize = 16;

#[derive(CubeLaunch, CubeType)]
pub struct Prefetch {
    /// Of slots, in all sequences.
    runs: usize,
    slot_bytes: usize,
}

impl Prefetch {
    /// For so many `processors`. It asks for nothing with none.
    pub fn arg(attention: &Attention, processors: u32) -> PrefetchLaunch {
        let [key_bytes, value_bytes] =
            attention.stores.each_ref().map(|store| store.row_bytes(attention.queries.dtype));
        let fits = attention.context != Context::Queries
            && attention.table.rows() > 0
            && key_bytes == value_bytes
            && key_bytes.is_multiple_of(CHUNK);
        let runs = processors as usize * PREFETCHED_BYTES / (2 * RUN_SLOTS * key_bytes);
        PrefetchLaunch::new(if fits { runs } else { 0 }, key_bytes)
    }
}

#[cube]
impl Prefetch {
    pub fn start<F: Float, N: Size, W: Size>(
        &self,
        paging: &Paging,
        keys: &StoreView<F, N, W>,
        values: &StoreView<F, N, W>,
    ) {
        if has_ptx(90u32) {
            let cubes = (CUBE_COUNT_X * CUBE_COUNT_Y * CUBE_COUNT_Z) as usize;
            let cube = grid_row() * CUBE_COUNT_X as usize + CUBE_POS_X as usize;
            let run = cube + UNIT_POS as usize * cubes;
            if cube < self.runs && run < self.runs {
                let (first, slots) = paging.likely_slots(run, RUN_SLOTS);
                let start = first as u64 * self.slot_bytes as u64;
                let bytes = (slots * self.slot_bytes) as u32;
                if slots > 0 {
                    prefetch(keys.address() + start, bytes, eviction_policy(false));
                    prefetch(values.address() + start, bytes, eviction_policy(false));
                }
            }
        }
    }
}
