use super::{
    geometry::Geometry, indexing::Task, kv_range::KvRange, merge::Partials, paging::Paging,
    prefetch::Prefetch, score::Scoring, simt::attend_simt, split::Splitting,
    tensor_core::attend_on_tensor_cores,
};
use crate::{
    common::{
        dependent_launch::await_earlier_kernels, extension::attribute::limit_registers,
        grid::grid_row, view::*,
    },
    kv_cache::store::StoreView,
};
use cubecl::prelude::*;

#[derive(CubeLaunch, CubeType)]
pub struct Extent {
    /// The GQA group size: the query heads of a KV head.
    group: usize,
    /// The loads in a slot of the cache.
    slot_stride: usize,
    splitting: Splitting,
    prefetch: Prefetch,
}

/// Neighbouring cubes take different heads of the same range, which are adjacent in memory.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn attend<F: Float, N: Size, W: Size>(
    queries: &Strided<F, N>,
    output: &mut Strided<F, N>,
    keys: &StoreView<F, N, W>,
    values: &StoreView<F, N, W>,
    partials: &mut Partials<N>,
    paging: &Paging,
    scoring: &Scoring,
    extent: &Extent,
    #[comptime] geometry: Geometry,
    #[define(F)] _dtype: ElemType,
) {
    if comptime![geometry.fits_128_registers()] {
        limit_registers(128usize);
    }
    paging.prefetch();
    extent.prefetch.start::<F, N, W>(paging, keys, values);
    await_earlier_kernels();
    let (range, stride) = (grid_row(), comptime![geometry.stride()]);
    let lanes = comptime![geometry.plane_lanes];
    let split = extent.splitting.find(paging, range, stride, lanes);
    if split.count == 0 {
        terminate!();
    }
    if extent.splitting.ranges > 0 && split.number == 0 && CUBE_POS_X == 0 && UNIT_POS == 0 {
        partials.set_ranges(split.item, range, split.count);
    }
    let first =
        RowCoord { token: split.item, head: CUBE_POS_X as usize * comptime![geometry.heads] };
    let head_start = first.head / extent.group * comptime![geometry.loads_per_head()];
    let kv_range = KvRange::new(paging, &split, head_start, extent.slot_stride, stride, lanes);
    let task = Task { first, range, is_whole: split.count == 1 };
    if comptime![geometry.mma.is_some()] {
        attend_on_tensor_cores::<F, N, W>(
            queries, output, keys, values, partials, paging, scoring, &kv_range, &task, geometry,
        );
    } else {
        attend_simt::<F, N, W>(
            queries, output, keys, values, partials, paging, scoring, &kv_range, &task, geometry,
        );
    }
}
