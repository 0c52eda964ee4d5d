//! A row's first tiles in shared memory, so that they are read from global memory only once. Each unit keeps
//! its own vectors, so no barrier is needed.

use super::kernel::Extent;
use crate::common::{
    assembly::{global_address, shared_address},
    cast::to_f32,
    hopper::copy,
    view::VECTOR_BYTES,
};
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Stash<F: Float, N: Size> {
    vectors: ComptimeOption<Shared<[Vector<F, N>]>>,
}

#[cube]
impl<F: Float, N: Size> Stash<F, N> {
    /// The row has more tiles than the extent stashes.
    pub fn fill(input: &[Vector<F, N>], extent: &Extent, row: usize) -> Stash<F, N> {
        let (lanes, units) = (N::value(), comptime![extent.cube.units as usize]);
        let each = comptime![(extent.stashed_tiles * extent.values_per_unit) as usize / lanes];
        let vectors = if comptime![each > 0] {
            let vectors = Shared::<[Vector<F, N>]>::new_slice(comptime![each * units]);
            let first = (row * extent.input_stride + UNIT_POS as usize) as u64;
            let source = global_address::<Vector<F, N>>(input) + first * VECTOR_BYTES as u64;
            let target = shared_address::<Vector<F, N>>(&vectors) + UNIT_POS * VECTOR_BYTES as u32;
            #[unroll]
            for index in 0..each {
                let offset = comptime![index * units * VECTOR_BYTES];
                copy::chunk(target + offset as u32, source + offset as u64, VECTOR_BYTES as u32);
                if comptime![(index + 1).is_multiple_of(extent.values_per_unit as usize / lanes)] {
                    copy::commit_chunks();
                }
            }
            ComptimeOption::new_Some(vectors)
        } else {
            ComptimeOption::new_None()
        };
        Stash::<F, N> { vectors }
    }

    /// A unit's vectors of a tile, from the row's vector `start` on. Past the row, its last repeats.
    pub fn read(
        &self,
        input: &[Vector<F, N>],
        extent: &Extent,
        row: usize,
        start: u32,
    ) -> Array<Vector<f32, N>> {
        let lanes = N::value();
        let count = comptime![extent.values_per_unit as usize / lanes];
        let (mut loaded, mut is_stashed) = (Array::<Vector<f32, N>>::new(count), false);
        #[comptime]
        if let ComptimeOption::Some(vectors) = &self.vectors {
            is_stashed = start < comptime![extent.stashed_tiles * extent.cube.units * count as u32];
            if is_stashed {
                #[unroll]
                for tile in 0..comptime![extent.stashed_tiles] {
                    if start / comptime![extent.cube.units * count as u32] == tile {
                        copy::await_commits(comptime![extent.stashed_tiles - 1 - tile]);
                    }
                }
                #[unroll]
                for index in 0..count {
                    loaded[index] =
                        to_f32::<F, N>(vectors[(start + index as u32 * CUBE_DIM) as usize]);
                }
            }
        }
        if !is_stashed {
            let last = (extent.width - 1) / lanes as u32;
            #[unroll]
            for index in 0..count {
                // Clamping instead of branching lets all the loads be in flight at once.
                let at = min(start + index as u32 * CUBE_DIM, last);
                loaded[index] = to_f32::<F, N>(input[row * extent.input_stride + at as usize]);
            }
        }
        loaded
    }
}
