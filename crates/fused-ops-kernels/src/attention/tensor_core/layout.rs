//! Which head, tokens and columns a lane has, given its instruction's fragments.
//!
//! A query or a weight is a high and a low f16. NVIDIA's eight columns are both parts of four heads, since
//! a lane accumulates two adjacent ones. AMD's are one part of 16 heads, and it takes an instruction for
//! each part. Either way a lane gets both sums of one head, for some of the tile's rows.

use crate::{
    attention::geometry::{Geometry, LoadPattern, TILE},
    common::{mma::*, reduce::LaneSet},
};
use cubecl::prelude::*;

/// The rows whose sums a lane gets. When scoring, those are tokens.
pub fn lane_sums(mma: Mma) -> usize {
    TILE * Geometry::mma_heads(mma) / mma.lanes()
}

/// A key is a row of the instruction.
pub fn key_pattern(geometry: Geometry) -> LoadPattern {
    let (mma, loads_per_head) = (geometry.instruction(), geometry.loads_per_head());
    LoadPattern { tokens: mma.lane_rows(), spacing: 8, lanes: mma.parts(), loads_per_head }
}

/// A value gives one column to each row. On AMD a lane has the tokens that it scored.
pub fn value_pattern(geometry: Geometry) -> LoadPattern {
    let (mma, loads_per_head) = (geometry.instruction(), geometry.loads_per_head());
    let spacing = if mma.is_nvidia() { 4 } else { 1 };
    LoadPattern { tokens: 4, spacing, lanes: mma.columns(), loads_per_head }
}

/// The first of the tokens in a lane's [`value_pattern`].
#[cube]
pub fn first_value_token(#[comptime] mma: Mma) -> usize {
    if comptime![mma.is_nvidia()] { part(mma) } else { part(mma) * 4 }
}

/// The row of number `index` of the [`lane_sums`].
#[cube]
pub fn summed_row(#[comptime] index: usize, #[comptime] mma: Mma) -> usize {
    if comptime![mma.is_nvidia()] {
        line(mma) + comptime![index * 8]
    } else {
        part(mma) * comptime![lane_sums(mma)] + index
    }
}

/// The head of a head tile whose sums this lane gets.
#[cube]
pub fn summed_head(#[comptime] mma: Mma) -> usize {
    if comptime![mma.is_nvidia()] { part(mma) } else { line(mma) }
}

/// The head of a head tile whose column this lane supplies.
#[cube]
pub fn supplied_head(#[comptime] mma: Mma) -> usize {
    if comptime![mma.is_nvidia()] { line(mma) / 2 } else { line(mma) }
}

/// The lanes with one [`summed_head`].
pub fn head_lanes(mma: Mma) -> LaneSet {
    let spacing = Geometry::mma_heads(mma) as u32;
    LaneSet { spacing, count: mma.lanes() as u32 / spacing }
}
