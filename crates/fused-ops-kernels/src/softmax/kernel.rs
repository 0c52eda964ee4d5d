use super::{
    stash::Stash,
    stats::{PARTIAL_WORDS, Stats},
    tile::Tile,
};
use crate::common::{
    CubeShape, dependent_launch::await_earlier_kernels, grid::grid_row, per_row::RowValues,
    weight::*,
};
use cubecl::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Phase {
    /// One cube does a whole row.
    Whole,
    /// A cube of a split row stores its max and sum.
    Measure,
    /// A cube of a split row merges those, and writes its part.
    Write,
}

#[derive(CubeLaunch, CubeType)]
pub struct Extent {
    pub rows: usize,
    pub width: u32,
    /// The strides count vectors.
    pub input_stride: usize,
    pub output_stride: usize,
    pub tiles_per_cube: u32,
    #[cube(comptime)]
    pub cube: CubeShape,
    #[cube(comptime)]
    pub values_per_unit: u32,
    /// It is 0 unless a cube has a whole row, in vectors of 16 bytes.
    #[cube(comptime)]
    pub stashed_tiles: u32,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn softmax<F: Float, O: Float, N: Size>(
    input: &[Vector<F, N>],
    output: &mut [Vector<O, N>],
    temperatures: &RowValues<f32>,
    partials: &mut [u32],
    extent: &Extent,
    #[comptime] phase: Phase,
    #[define(F, O)] _dtypes: [ElemType; 2],
) {
    await_earlier_kernels();
    let row = grid_row();
    if row >= extent.rows {
        terminate!();
    }
    let tile_width = comptime![extent.cube.units * extent.values_per_unit];
    let first_tile = CUBE_POS_X * extent.tiles_per_cube;
    let last_tile = min(first_tile + extent.tiles_per_cube - 1, (extent.width - 1) / tile_width);
    let temperature = temperatures.at(row);
    let (inverse_temperature, greedy) = (inverse_temperature(temperature), is_zero(temperature));
    let row_partials = row * CUBE_COUNT_X as usize * PARTIAL_WORDS;

    let stash = Stash::<F, N>::fill(input, extent, row);
    let mut tile = Tile::new(comptime![extent.values_per_unit], comptime![extent.cube.units]);
    let mut own = Stats::empty();
    if comptime![phase != Phase::Write] {
        for index in first_tile..last_tile {
            tile.load::<F, N>(input, &stash, extent, row, index);
            tile.accumulate::<N>(&mut own, inverse_temperature, greedy);
        }
    }
    tile.load::<F, N>(input, &stash, extent, row, last_tile);
    let mut merged = Stats::empty();
    if comptime![phase == Phase::Write] {
        for split in range_stepped(UNIT_POS, CUBE_COUNT_X, CUBE_DIM) {
            merged.merge(
                Stats::read(&*partials, row_partials + split as usize * PARTIAL_WORDS),
                inverse_temperature,
            );
        }
    }
    tile.accumulate::<N>(&mut own, inverse_temperature, greedy);
    if comptime![phase != Phase::Write] {
        merged = own;
    }
    let total = merged.reduce_cube(inverse_temperature, greedy, comptime![extent.cube]);

    if comptime![phase == Phase::Measure] {
        if UNIT_POS == 0 {
            total.write(partials, row_partials + CUBE_POS_X as usize * PARTIAL_WORDS);
        }
    } else {
        let valid = u32::reinterpret(temperature) < INFINITY_BITS || greedy;
        let is_defined = valid
            && u32::reinterpret(total.maximum) != NEG_INFINITY_BITS
            && u32::reinterpret(total.sum) < INFINITY_BITS;
        let normalisation =
            select(is_defined, select(greedy, 1.0, 1.0 / total.sum), from_bits(NAN_BITS));
        let rescale = select(greedy, 1.0, weight(own.maximum, total.maximum, inverse_temperature));
        if greedy {
            tile.one_hot::<N>(total.first);
        }
        tile.store::<O, N>(output, extent, row, rescale * normalisation);

        // Backwards, since the tiles read last are the likeliest to be in cache.
        for back in 0..last_tile - first_tile {
            tile.load::<F, N>(input, &stash, extent, row, last_tile - 1 - back);
            if greedy {
                tile.one_hot::<N>(total.first);
            } else {
                tile.exponentiate(total.maximum, inverse_temperature);
            }
            tile.store::<O, N>(output, extent, row, normalisation);
        }
    }
}
