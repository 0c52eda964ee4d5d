//! Joins running softmaxes: the streams of a cube, and the parts of a sequence.

use super::{plan::Geometry, stream::*};
use crate::{
    heads::*,
    parts::{grid::grid_item, reduce::*},
};
use cubecl::prelude::*;

/// What each part of each head leaves for [`merge_parts`]. With one part it is not touched.
#[derive(CubeLaunch, CubeType)]
pub struct Parts<N: Size> {
    /// `[row, part, vector]`.
    sums: Box<[Vector<f32, N>]>,
    /// `[row, part]`: the peak, and the total.
    stats: Box<[f32]>,
    pub count: usize,
}

/// A head with no tokens gives zeros.
#[cube]
fn mean<N: Size>(sum: Vector<f32, N>, total: f32) -> Vector<f32, N> {
    sum / Vector::new(select(total == 0.0, 1.0, total))
}

/// `first_row` is that of the sequence's first head. The whole cube must call.
#[cube]
pub fn merge_streams<F: Float, N: Size>(
    stream: &Stream<N>,
    output: &mut Strided<F, N>,
    parts: &mut Parts<N>,
    first: Place,
    first_row: usize,
    part: usize,
    #[comptime] geometry: Geometry,
) {
    let (heads, units, lanes) =
        (comptime![geometry.heads], comptime![geometry.units], comptime![geometry.lanes]);
    let (streams, turns, unit) =
        (comptime![geometry.streams()], comptime![geometry.turns()], UNIT_POS as usize);
    let mut sums = Shared::<[Vector<f32, N>]>::new_slice(comptime![heads * units]);
    let mut peaks = Shared::<[f32]>::new_slice(comptime![heads * streams]);
    let mut totals = Shared::<[f32]>::new_slice(comptime![heads * streams]);
    if unit % lanes < comptime![geometry.hand()] {
        #[unroll]
        for hand in 0..comptime![geometry.hands()] {
            let head = head_in(comptime![hand * geometry.hand()], geometry);
            peaks[head * streams + unit / lanes] = stream.peaks[hand];
            totals[head * streams + unit / lanes] = stream.totals[hand];
        }
    }
    #[unroll(turns <= 4)]
    for turn in 0..turns {
        #[unroll]
        for seat in 0..heads {
            sums[head_in(seat, geometry) * units + unit] = stream.sums[seat * turns + turn];
        }
        sync_cube();
        for item in range_stepped(unit, comptime![heads * lanes].runtime(), units.runtime()) {
            let (head, lane) = (item / lanes, item % lanes);
            let mut peak = peaks[head * streams];
            #[unroll(streams <= 16)]
            for other in 1..streams {
                peak = max(peak, peaks[head * streams + other]);
            }
            let (mut sum, mut total) = (Vector::<f32, N>::new(0.0f32), 0.0f32);
            #[unroll(streams <= 16)]
            for other in 0..streams {
                let fade = (peaks[head * streams + other] - peak).exp();
                sum += sums[head * units + other * lanes + lane] * Vector::new(fade);
                total += totals[head * streams + other] * fade;
            }

            let (place, vector) =
                (Place { token: first.token, head: first.head + head }, turn * lanes + lane);
            let index = (first_row + place.head) * parts.count + part;
            if vector < comptime![geometry.vectors] {
                if parts.count == 1 {
                    output.store(place, vector, mean::<N>(sum, total));
                } else {
                    parts.sums[index * comptime![geometry.vectors] + vector] = sum;
                    if vector == 0 {
                        parts.stats[2 * index] = peak;
                        parts.stats[2 * index + 1] = total;
                    }
                }
            }
        }
        sync_cube();
    }
}

/// `sharers` lanes take the parts of one vector in turn.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn merge_parts<F: Float, N: Size>(
    output: &mut Strided<F, N>,
    parts: &Parts<N>,
    items: usize,
    heads: usize,
    #[comptime] vectors: usize,
    #[comptime] sharers: usize,
    #[define(F)] _dtype: ElemType,
) {
    let (wanted, sharer) = (grid_item() / sharers, grid_item() % sharers);
    let item = min(wanted, items - 1);
    let (row, vector) = (item / vectors, item % vectors);
    let (mut sum, mut total) = (Vector::<f32, N>::new(0.0f32), 0.0f32);
    let mut peak = NO_PEAK.runtime();
    for part in range_stepped(sharer, parts.count, sharers.runtime()) {
        let index = row * parts.count + part;
        let (own_peak, own_total) = (parts.stats[2 * index], parts.stats[2 * index + 1]);
        let higher = max(peak, own_peak);
        let (fade, own_fade) = ((peak - higher).exp(), (own_peak - higher).exp());
        sum =
            sum * Vector::new(fade) + parts.sums[index * vectors + vector] * Vector::new(own_fade);
        total = total * fade + own_total * own_fade;
        peak = higher;
    }

    let lanes = comptime![sharers as u32];
    let fade = (peak - group_max::<f32>(peak, lanes)).exp();
    total = group_sum(total * fade, lanes);
    #[unroll]
    for column in 0..N::value() {
        let joined = group_sum(sum.extract(column) * fade, lanes);
        sum.insert(column, joined);
    }
    if sharer == 0 && wanted < items {
        output.store(Place::of_row(row, heads), vector, mean::<N>(sum, total));
    }
}
