//! The part of a row that is in registers.

use super::{kernel::Extent, stash::Stash, stats::Stats};
use crate::common::{assembly::opaque, cast::narrow, math::exp2, weight::*};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// A unit's share of a tile. Its vectors are a cube's width apart, so that loads coalesce.
#[derive(CubeType)]
pub struct Tile {
    values: Array<f32>,
    /// The unit's first vector, counted from the start of the row.
    start: u32,
    /// The Kahan compensation: what rounding has so far left out of the running sum.
    compensation: f32,
    #[cube(comptime)]
    values_per_unit: usize,
    #[cube(comptime)]
    units: usize,
}

#[cube]
impl Tile {
    pub fn new(#[comptime] values_per_unit: u32, #[comptime] units: u32) -> Tile {
        let (values_per_unit, units) =
            (comptime![values_per_unit as usize], comptime![units as usize]);
        Tile {
            values: Array::new(values_per_unit),
            start: 0,
            compensation: 0.0,
            values_per_unit,
            units,
        }
    }

    fn first_column<N: Size>(&self) -> u32 {
        self.start * N::value() as u32
    }

    /// A value's distance from the unit's first column. Bounds tests use these constants, since
    /// keeping each value's column would double the registers.
    fn offset<N: Size>(&self, index: usize) -> u32 {
        let lanes = N::value();
        (index / lanes * self.units * lanes + index % lanes) as u32
    }

    /// Columns past the row become -inf.
    pub fn load<F: Float, N: Size>(
        &mut self,
        input: &[Vector<F, N>],
        stash: &Stash<F, N>,
        extent: &Extent,
        row: usize,
        tile: u32,
    ) {
        let lanes = N::value();
        let vectors = comptime![self.values_per_unit / lanes];
        self.start = tile * CUBE_DIM * vectors as u32 + UNIT_POS;
        let all = stash.read(input, extent, row, self.start);
        #[unroll]
        for vector in 0..vectors {
            let loaded = all[vector];
            #[unroll]
            for lane in 0..lanes {
                self.values[vector * lanes + lane] = loaded.extract(lane);
            }
        }
        let remaining = extent.width - min(self.first_column::<N>(), extent.width);
        if self.offset::<N>(comptime![self.values_per_unit - 1].runtime()) >= remaining {
            #[unroll]
            for index in 0..self.values_per_unit {
                let inside = self.offset::<N>(index) < remaining;
                self.values[index] =
                    select(inside, self.values[index], from_bits(NEG_INFINITY_BITS));
            }
        }
    }

    /// Adds the tile to `stats`, and replaces its values by their weights relative to the new max.
    pub fn accumulate<N: Size>(
        &mut self,
        stats: &mut Stats,
        inverse_temperature: f32,
        greedy: bool,
    ) {
        let mut maximum = stats.maximum;
        #[unroll]
        for index in 0..self.values_per_unit {
            maximum = max(maximum, self.values[index]);
        }
        if greedy && maximum > stats.maximum {
            let (mut earliest, wanted) = (0usize, from_bits(opaque(u32::reinterpret(maximum))));
            #[unroll]
            for back in 0..self.values_per_unit {
                let index = comptime![self.values_per_unit - 1 - back];
                earliest = select(self.values[index] == wanted, index, earliest);
            }
            stats.first = self.first_column::<N>() + self.offset::<N>(earliest);
        }
        self.exponentiate(maximum, inverse_temperature);
        let mut sum = 0.0f32;
        #[unroll]
        for index in 0..self.values_per_unit {
            sum += self.values[index];
        }
        // Kahan summation, or a long row's small tiles would be lost beside its max.
        let rescale = weight(stats.maximum, maximum, inverse_temperature);
        let (earlier, added) = (stats.sum * rescale, sum + self.compensation * rescale);
        stats.sum = earlier + added;
        self.compensation = added - (stats.sum - earlier);
        stats.maximum = maximum;
    }

    /// As [`weight`], with its test for infinity made once instead of for each value.
    pub fn exponentiate(&mut self, maximum: f32, inverse_temperature: f32) {
        let mut base = max(maximum, f32::MIN);
        if u32::reinterpret(maximum) == INFINITY_BITS {
            let infinity = from_bits(opaque(INFINITY_BITS));
            base = 0.0;
            #[unroll]
            for index in 0..self.values_per_unit {
                self.values[index] = -gap(self.values[index], infinity);
            }
        }
        let slope = min(inverse_temperature * LOG2_E, f32::MAX);
        #[unroll]
        for index in 0..self.values_per_unit {
            self.values[index] = exp2((self.values[index] - base) * slope);
        }
    }

    pub fn one_hot<N: Size>(&mut self, column: u32) {
        // An earlier column wraps round to an offset that no value has.
        let offset = opaque(column - self.first_column::<N>());
        #[unroll]
        for index in 0..self.values_per_unit {
            self.values[index] = select(self.offset::<N>(index) == offset, 1.0, 0.0);
        }
    }

    pub fn store<O: Float, N: Size>(
        &self,
        output: &mut [Vector<O, N>],
        extent: &Extent,
        row: usize,
        factor: f32,
    ) {
        let lanes = N::value();
        let last = (extent.width - 1) / lanes as u32;
        #[unroll]
        for vector in 0..comptime![self.values_per_unit / lanes] {
            let mut scaled = Vector::<f32, N>::empty();
            #[unroll]
            for lane in 0..lanes {
                scaled.insert(lane, self.values[vector * lanes + lane] * factor);
            }
            let at = self.start + vector as u32 * CUBE_DIM;
            if at <= last {
                output[row * extent.output_stride + at as usize] = narrow::<O, N>(scaled);
            }
        }
    }
}
