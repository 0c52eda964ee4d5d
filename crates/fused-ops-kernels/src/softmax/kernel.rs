use crate::{
    Team,
    parts::{grid::grid_row, reduce::Reducer, weight::*},
    rows::RowValues,
};
use cubecl::prelude::*;

/// The words that a cube of a split row leaves for the second launch.
pub const PARTIAL_WORDS: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Phase {
    /// One cube does a whole row.
    Whole,
    /// A cube of a split row leaves its statistics.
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
    pub team: Team,
    #[cube(comptime)]
    pub held: u32,
}

/// What is known of some columns.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Stats {
    peak: f32,
    /// The weights against `peak`. NaN in the columns makes it NaN.
    sum: f32,
    /// The first column that holds `peak`; kept only at temperature 0.
    first: u32,
}

#[cube(launch_unchecked, address_type = "dynamic")]
pub fn softmax<F: Float, O: Float, N: Size>(
    input: &[Vector<F, N>],
    output: &mut [Vector<O, N>],
    temperatures: &RowValues<f32>,
    partials: &mut [u32],
    extent: &Extent,
    #[comptime] phase: Phase,
    #[define(F, O)] _dtypes: [ElemType; 2],
) {
    let row = grid_row();
    if row >= extent.rows {
        terminate!();
    }
    let tile_width = comptime![extent.team.units * extent.held];
    let first_tile = CUBE_POS_X * extent.tiles_per_cube;
    let last_tile = min(first_tile + extent.tiles_per_cube - 1, (extent.width - 1) / tile_width);
    let temperature = temperatures.at(row);
    let (sharpness, greedy) = (sharpness(temperature), is_zero(temperature));
    let row_partials = row * CUBE_COUNT_X as usize * PARTIAL_WORDS;

    let mut tile = Tile::new(comptime![extent.held]);
    let mut own = Stats::empty();
    if comptime![phase != Phase::Write] {
        for index in first_tile..last_tile {
            tile.load::<F, N>(input, extent, row, index);
            tile.absorb::<N>(&mut own, sharpness, greedy);
        }
    }
    tile.load::<F, N>(input, extent, row, last_tile);
    let mut merged = Stats::empty();
    if comptime![phase == Phase::Write] {
        for cube in range_stepped(UNIT_POS, CUBE_COUNT_X, CUBE_DIM) {
            merged.merge(
                Stats::read(&*partials, row_partials + cube as usize * PARTIAL_WORDS),
                sharpness,
            );
        }
    }
    tile.absorb::<N>(&mut own, sharpness, greedy);
    if comptime![phase != Phase::Write] {
        merged = own;
    }
    let total = merged.over_cube(sharpness, greedy, comptime![extent.team]);

    if comptime![phase == Phase::Measure] {
        if UNIT_POS == 0 {
            total.write(partials, row_partials + CUBE_POS_X as usize * PARTIAL_WORDS);
        }
    } else {
        let valid = u32::reinterpret(temperature) < INFINITY_BITS || greedy;
        let alive = valid
            && u32::reinterpret(total.peak) != NEG_INFINITY_BITS
            && u32::reinterpret(total.sum) < INFINITY_BITS;
        let share = select(alive, select(greedy, 1.0, 1.0 / total.sum), from_bits(NAN_BITS));
        let rescale = select(greedy, 1.0, weight(own.peak, total.peak, sharpness));
        if greedy {
            tile.one_hot::<N>(total.first);
        }
        tile.store::<O, N>(output, extent, row, rescale * share);

        // Backwards, since the tiles read last are the likeliest to be in cache.
        for back in 0..last_tile - first_tile {
            tile.load::<F, N>(input, extent, row, last_tile - 1 - back);
            if greedy {
                tile.one_hot::<N>(total.first);
            } else {
                tile.weigh(total.peak, sharpness);
            }
            tile.store::<O, N>(output, extent, row, share);
        }
    }
}

#[cube]
impl Stats {
    fn empty() -> Stats {
        Stats { peak: from_bits(NEG_INFINITY_BITS), sum: 0.0, first: u32::MAX }
    }

    fn read(words: &[u32], at: usize) -> Stats {
        Stats { peak: from_bits(words[at]), sum: from_bits(words[at + 1]), first: words[at + 2] }
    }

    fn write(&self, words: &mut [u32], at: usize) {
        words[at] = u32::reinterpret(self.peak);
        words[at + 1] = u32::reinterpret(self.sum);
        words[at + 2] = self.first;
    }

    /// Takes in the statistics of later columns.
    fn merge(&mut self, later: Stats, sharpness: f32) {
        let peak = max(self.peak, later.peak);
        self.first = select(later.peak > self.peak, later.first, self.first);
        self.sum = self.sum * weight(self.peak, peak, sharpness)
            + later.sum * weight(later.peak, peak, sharpness);
        self.peak = peak;
    }

    fn over_cube(&self, sharpness: f32, greedy: bool, #[comptime] team: Team) -> Stats {
        let mut floats = Reducer::<f32>::new(team);
        let mut columns = Reducer::<u32>::new(team);
        let peak = floats.max(self.peak);
        let sum = floats.sum(self.sum * weight(self.peak, peak, sharpness));
        let mut first = select(self.peak == peak, self.first, u32::MAX);
        if greedy {
            first = columns.min(first);
        }
        Stats { peak, sum, first }
    }
}

/// A unit's share of a tile: vectors a cube apart, so that neighbouring units read neighbours.
#[derive(CubeType)]
struct Tile {
    values: Array<f32>,
    /// The unit's first vector, counted from the start of the row.
    start: u32,
    #[cube(comptime)]
    held: usize,
}

#[cube]
impl Tile {
    fn new(#[comptime] held: u32) -> Tile {
        let held = comptime![held as usize];
        Tile { values: Array::new(held), start: 0, held }
    }

    fn column<N: Size>(&self, index: usize) -> u32 {
        let lanes = N::value();
        (self.start + (index / lanes) as u32 * CUBE_DIM) * lanes as u32 + (index % lanes) as u32
    }

    /// Columns past the row become -inf.
    fn load<F: Float, N: Size>(
        &mut self,
        input: &[Vector<F, N>],
        extent: &Extent,
        row: usize,
        tile: u32,
    ) {
        let lanes = N::value();
        let vectors = comptime![self.held / lanes];
        let last = (extent.width - 1) / lanes as u32;
        self.start = tile * CUBE_DIM * vectors as u32 + UNIT_POS;
        #[unroll]
        for vector in 0..vectors {
            // Clamping instead of branching lets all the loads be in flight at once.
            let at = min(self.start + vector as u32 * CUBE_DIM, last);
            let loaded =
                Vector::<f32, N>::cast_from(input[row * extent.input_stride + at as usize]);
            #[unroll]
            for lane in 0..lanes {
                self.values[vector * lanes + lane] = loaded.extract(lane);
            }
        }
        if self.column::<N>(comptime![self.held - 1].runtime()) >= extent.width {
            #[unroll]
            for index in 0..self.held {
                let inside = self.column::<N>(index) < extent.width;
                self.values[index] =
                    select(inside, self.values[index], from_bits(NEG_INFINITY_BITS));
            }
        }
    }

    /// Adds the tile to `stats`, and leaves it as weights against their new peak.
    fn absorb<N: Size>(&mut self, stats: &mut Stats, sharpness: f32, greedy: bool) {
        let mut peak = stats.peak;
        #[unroll]
        for index in 0..self.held {
            peak = max(peak, self.values[index]);
        }
        if greedy && peak > stats.peak {
            stats.first = u32::MAX;
            #[unroll]
            for index in 0..self.held {
                let column = select(self.values[index] == peak, self.column::<N>(index), u32::MAX);
                stats.first = min(stats.first, column);
            }
        }
        self.weigh(peak, sharpness);
        let mut sum = 0.0f32;
        #[unroll]
        for index in 0..self.held {
            sum += self.values[index];
        }
        stats.sum = stats.sum * weight(stats.peak, peak, sharpness) + sum;
        stats.peak = peak;
    }

    /// As [`weight`], with its test for infinity made once instead of for each value.
    fn weigh(&mut self, peak: f32, sharpness: f32) {
        let mut base = max(peak, f32::MIN);
        if u32::reinterpret(peak) == INFINITY_BITS {
            base = 0.0;
            #[unroll]
            for index in 0..self.held {
                self.values[index] = -depth(self.values[index], peak);
            }
        }
        #[unroll]
        for index in 0..self.held {
            self.values[index] = ((self.values[index] - base) * sharpness).exp();
        }
    }

    fn one_hot<N: Size>(&mut self, column: u32) {
        #[unroll]
        for index in 0..self.held {
            self.values[index] = select(self.column::<N>(index) == column, 1.0, 0.0);
        }
    }

    fn store<O: Float, N: Size>(
        &self,
        output: &mut [Vector<O, N>],
        extent: &Extent,
        row: usize,
        factor: f32,
    ) {
        let lanes = N::value();
        let last = (extent.width - 1) / lanes as u32;
        #[unroll]
        for vector in 0..comptime![self.held / lanes] {
            let mut scaled = Vector::<f32, N>::empty();
            #[unroll]
            for lane in 0..lanes {
                scaled.insert(lane, self.values[vector * lanes + lane] * factor);
            }
            let at = self.start + vector as u32 * CUBE_DIM;
            if at <= last {
                output[row * extent.output_stride + at as usize] = Vector::cast_from(scaled);
            }
        }
    }
}
