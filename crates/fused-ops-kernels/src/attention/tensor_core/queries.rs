//! A cube's queries as the instruction's columns, and their scores with a tile of keys.

use super::{
    hi_lo::*,
    layout::*,
    tile::{Tile, from_token},
};
use crate::{
    attention::{
        geometry::Geometry,
        indexing::{Task, lane_vector},
        score::Scoring,
    },
    common::{
        mma::*,
        reduce::max_over,
        view::{RowCoord, Strided},
        weight::{INFINITY_BITS, NEG_INFINITY_BITS, SIGN_BIT, from_bits},
        widen::{in_pair_order, pairs},
    },
};
use cubecl::prelude::*;

/// A query is scaled until its largest value has this exponent, the last that f16 can round up from.
const TOP_EXPONENT: u32 = 14;

#[derive(CubeType)]
pub struct Queries {
    /// `[head_tile, step]`. A step takes four values of a key from each lane.
    columns: Sequence<Column>,
    /// Undoes the scaling of the head that this lane scores in each head tile.
    gains: Array<f32>,
    key_scale: f32,
    #[cube(comptime)]
    geometry: Geometry,
}

#[cube]
impl Queries {
    /// Columns past the cube's last head repeat it. The whole plane must call.
    pub fn new<F: Float, N: Size>(
        source: &Strided<F, N>,
        task: &Task,
        key_scale: f32,
        #[comptime] geometry: Geometry,
    ) -> Queries {
        let (mma, head_tiles) =
            (comptime![geometry.instruction()], comptime![geometry.head_tiles()]);
        let steps = comptime![geometry.vectors / mma.parts()];
        let mut columns = Sequence::<Column>::new();
        let mut gains = Array::<f32>::new(head_tiles);
        #[unroll]
        for head_tile in 0..head_tiles {
            let wanted = head_tile * comptime![geometry.heads_per_tile()] + supplied_head(mma);
            let head = min(wanted, comptime![geometry.heads - 1].runtime());
            let coord = task.coord(head);
            if comptime![geometry.half().is_some()] {
                #[unroll]
                for step in 0..steps {
                    let vector = lane_vector(part(mma), step, comptime![mma.parts()], geometry);
                    let stored = source.data[source.index(coord, vector)];
                    columns.push(Column::exact(Fragment::reinterpret(stored)));
                }
            } else {
                gains[head_tile] = push_scaled::<F, N>(&mut columns, source, coord, geometry);
            }
        }
        Queries { columns, gains, key_scale, geometry }
    }

    /// As `[head_tile, token]`, for the tokens that this lane sums. One that does not exist scores minus
    /// infinity. The whole plane must call.
    pub fn scores<F: Float, N: Size, W: Size>(
        &self,
        keys: &Tile<F, N, W>,
        present: u32,
        scoring: &Scoring,
    ) -> Array<f32> {
        let geometry = comptime![self.geometry];
        let (mma, head_tiles) =
            (comptime![geometry.instruction()], comptime![geometry.head_tiles()]);
        let steps = comptime![geometry.vectors / mma.parts()];
        let mut products = Sequence::<Products>::new();
        #[unroll]
        for _ in 0..head_tiles {
            products.push(Products::zeros(mma));
        }
        #[unroll]
        for step in 0..steps {
            let key = key_fragment::<F, N, W>(keys, step, geometry);
            let last = comptime![(mma.lane_rows() - 1) * steps + step];
            let last_key = key_fragment::<F, N, W>(keys, last, geometry);
            #[unroll]
            for head_tile in 0..head_tiles {
                let column = self.columns.index(comptime![head_tile * steps + step]);
                products.index_mut(head_tile).add(key, last_key, column);
            }
        }
        let (tokens, first) = (comptime![lane_sums(mma)], summed_row(0usize, mma));
        let present = from_token(first, present);
        let mut scores = Array::<f32>::new(comptime![head_tiles * tokens]);
        #[unroll]
        for head_tile in 0..head_tiles {
            #[unroll]
            for token in 0..tokens {
                let own = products.index(head_tile);
                let score = scoring.of(if comptime![geometry.half().is_some()] {
                    own.high(token)
                } else {
                    own.joined(token) * self.gains[head_tile] * self.key_scale
                });
                let exists = (present >> (summed_row(token, mma) - first) as u32) & 1 == 1;
                scores[head_tile * tokens + token] =
                    select(exists, score, from_bits(NEG_INFINITY_BITS));
            }
        }
        scores
    }
}

#[cube]
fn key_fragment<F: Float, N: Size, W: Size>(
    keys: &Tile<F, N, W>,
    #[comptime] index: usize,
    #[comptime] geometry: Geometry,
) -> Fragment {
    if comptime![geometry.half().is_some()] {
        keys.codes.two_words(index)
    } else {
        pairs(keys.codes.word(index), comptime![geometry.converts])
    }
}

/// Adds the steps of the head at `coord`, scaled into f16's range, to meet FP8 keys. Returns what undoes
/// that for the head that this lane scores. The whole plane must call.
#[cube]
fn push_scaled<F: Float, N: Size>(
    columns: &mut Sequence<Column>,
    source: &Strided<F, N>,
    coord: RowCoord,
    #[comptime] geometry: Geometry,
) -> f32 {
    let mma = comptime![geometry.instruction()];
    let steps = comptime![geometry.vectors / mma.parts()];
    let (mut slices, mut largest) = (Array::<Float4>::new(steps), 0u32);
    #[unroll]
    for step in 0..steps {
        let vector = lane_vector(part(mma), step, comptime![mma.parts()], geometry);
        let (loaded, mut slice) = (source.load(coord, vector), Float4::empty());
        #[unroll]
        for column in 0..4usize {
            slice.insert(column, loaded.extract(column));
            largest = max(largest, u32::reinterpret(loaded.extract(column)) & !SIGN_BIT);
        }
        slices[step] = in_pair_order(slice, comptime![geometry.converts]);
    }
    largest = max_over::<u32>(largest, comptime![mma.line_lanes()]);
    // The exponent field of the gain. It and its reciprocal are normal.
    let exponent = max(largest >> 23, TOP_EXPONENT + 1) - TOP_EXPONENT;
    let scale = Float4::new(from_bits((254 - exponent) << 23));
    // The low part of an infinity is NaN, which a soft cap would not bound.
    let is_infinite = largest >= INFINITY_BITS;
    #[unroll]
    for step in 0..steps {
        columns.push(Column::new(slices[step] * scale, is_infinite, mma));
    }
    let gain = from_bits(exponent << 23);
    // On NVIDIA a lane sums another head than it supplies.
    if comptime![mma.is_nvidia()] { plane_shuffle(gain, part(mma) as u32 * 8) } else { gain }
}
