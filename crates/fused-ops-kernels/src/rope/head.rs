//! One head in the registers of a few adjacent lanes.
//!
//! A lane holds pairs of vectors that rotate into each other: half the rotary width apart in the
//! NeoX layout, and adjacent in the interleaved one. Past the rotary width they are adjacent too.

use crate::{
    common::{
        cast::rounded,
        reduce::{any_group, group_sum},
        rms::*,
        view::*,
        weight::*,
    },
    kv_cache::store::StoreView,
};
use cubecl::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HeadLayout {
    pub vectors: usize,
    /// The pairs that rotate, which is also the vectors of cosines in a row of the table.
    pub rotary_pairs: usize,
    pub interleaved: bool,
    pub inverse: bool,
    /// The lanes that share a head.
    pub lanes: usize,
}

impl HeadLayout {
    /// The pairs that each lane holds.
    pub fn pairs_per_lane(&self) -> usize {
        self.vectors.div_ceil(2).div_ceil(self.lanes)
    }

    fn unrolls(&self) -> bool {
        self.pairs_per_lane() <= 2
    }
}

#[derive(CubeType)]
pub struct Head<N: Size> {
    /// The lane's pairs of vectors, one after another.
    registers: Array<Vector<f32, N>>,
    lane: usize,
    #[cube(comptime)]
    layout: HeadLayout,
}

#[cube]
impl<N: Size> Head<N> {
    pub fn new(lane: usize, #[comptime] layout: HeadLayout) -> Head<N> {
        Head::<N> { registers: Array::new(comptime![2 * layout.pairs_per_lane()]), lane, layout }
    }

    fn pair(&self, step: usize) -> usize {
        self.lane + step * comptime![self.layout.lanes]
    }

    /// Which of the head's vectors is in `registers[register]`. It may be past the end.
    fn vector(&self, register: usize) -> usize {
        let layout = comptime![self.layout];
        let (pair, side) = (self.pair(register / 2), register % 2);
        if comptime![layout.interleaved] {
            pair * 2 + side
        } else {
            let half = comptime![layout.rotary_pairs];
            select(pair < half, pair + side * half, pair * 2 + side)
        }
    }

    fn holds(&self, register: usize) -> bool {
        self.vector(register) < comptime![self.layout.vectors]
    }

    fn clamped(&self, register: usize) -> usize {
        min(self.vector(register), comptime![self.layout.vectors - 1])
    }

    pub fn load<F: Float>(&mut self, source: &Strided<F, N>, coord: RowCoord) {
        let layout = comptime![self.layout];
        #[unroll(layout.unrolls())]
        for register in 0..comptime![2 * layout.pairs_per_lane()] {
            self.registers[register] = source.load(coord, self.clamped(register));
        }
    }

    pub fn store<F: Float>(&self, target: &mut Strided<F, N>, coord: RowCoord) {
        let layout = comptime![self.layout];
        #[unroll(layout.unrolls())]
        for register in 0..comptime![2 * layout.pairs_per_lane()] {
            if self.holds(register) {
                target.store(coord, self.vector(register), self.registers[register]);
            }
        }
    }

    /// Writes what [`Self::store`] would, to a KV cache's store from its vector `start` on.
    pub fn cache<F: Float, W: Size>(&self, store: &mut StoreView<F, N, W>, start: usize) {
        let layout = comptime![self.layout];
        #[unroll(layout.unrolls())]
        for register in 0..comptime![2 * layout.pairs_per_lane()] {
            if self.holds(register) {
                store.write(
                    start + self.vector(register),
                    rounded::<F, N>(self.registers[register]),
                );
            }
        }
    }

    /// If the head `is_normed`, this may rescale it to suit the factor. The whole plane must call.
    pub fn norm_factor(&mut self, rms: &RmsParams, is_normed: bool) -> f32 {
        let layout = comptime![self.layout];
        let squares = self.squares(1.0);
        let mut factor = rms.factor(squares);
        let rescale = select(is_normed, rms.rescale(squares), 1.0f32);
        if any_group(rescale != 1.0, comptime![layout.lanes as u32]) {
            #[unroll(layout.unrolls())]
            for register in 0..comptime![2 * layout.pairs_per_lane()] {
                self.registers[register] *= Vector::new(rescale);
            }
            factor = rms.rescaled_factor(self.squares(rescale), rescale);
        }
        factor
    }

    fn squares(&self, rescale: f32) -> f32 {
        let layout = comptime![self.layout];
        let mut squares = 0.0f32;
        #[unroll(layout.unrolls())]
        for register in 0..comptime![2 * layout.pairs_per_lane()] {
            let own = rescaled_squares::<N>(self.registers[register], rescale);
            squares += select(self.holds(register), own, 0.0);
        }
        group_sum(squares, comptime![layout.lanes as u32])
    }

    pub fn normalise<G: Float>(&mut self, factor: f32, weight: &Strided<G, N>, rms: &RmsParams) {
        let layout = comptime![self.layout];
        #[unroll(layout.unrolls())]
        for register in 0..comptime![2 * layout.pairs_per_lane()] {
            let gain = rms.gain::<N>(weight.load_column(self.clamped(register)));
            self.registers[register] = self.registers[register] * Vector::new(factor) * gain;
        }
    }

    pub fn rotate(&mut self, table: &Strided<f32, N>, position: usize) {
        let layout = comptime![self.layout];
        let half = comptime![layout.rotary_pairs];
        let lanes = N::value();
        #[unroll(layout.unrolls())]
        for step in 0..comptime![layout.pairs_per_lane()] {
            let pair = self.pair(step);
            if pair < half {
                let angles = RowCoord { token: 0usize, head: position };
                let (cos, stored) = (table.load(angles, pair), table.load(angles, pair + half));
                let sin = if comptime![layout.inverse] { -stored } else { stored };
                let mut values = Array::<f32>::new(comptime![2 * lanes]);
                #[unroll]
                for lane in 0..lanes {
                    values[lane] = self.registers[step * 2].extract(lane);
                    values[lanes + lane] = self.registers[step * 2 + 1].extract(lane);
                }
                #[unroll]
                for lane in 0..lanes {
                    let first = lane * comptime![if layout.interleaved { 2usize } else { 1 }];
                    let second = first + comptime![if layout.interleaved { 1 } else { lanes }];
                    let (x, y) = (values[first], values[second]);
                    values[first] = x * cos.extract(lane) - y * sin.extract(lane);
                    values[second] = y * cos.extract(lane) + x * sin.extract(lane);
                }
                #[unroll]
                for side in 0..2usize {
                    let mut vector = Vector::<f32, N>::empty();
                    #[unroll]
                    for lane in 0..lanes {
                        vector.insert(lane, values[side * lanes + lane]);
                    }
                    self.registers[step * 2 + side] = vector;
                }
            }
        }
    }

    pub fn fill_with_nan(&mut self) {
        let layout = comptime![self.layout];
        #[unroll(layout.unrolls())]
        for register in 0..comptime![2 * layout.pairs_per_lane()] {
            self.registers[register] = Vector::new(from_bits(NAN_BITS));
        }
    }
}
