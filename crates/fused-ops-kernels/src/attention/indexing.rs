//! Which heads, tokens and vectors a unit has, on tensor cores or off them.

use super::geometry::Geometry;
use crate::common::view::RowCoord;
use cubecl::prelude::*;

/// What a cube computes.
#[derive(CubeType)]
pub struct Task {
    /// The first of its heads.
    pub first: RowCoord,
    /// The number of its KV range, among those of all queries.
    pub range: usize,
    /// Whether that is its query's only one.
    pub is_whole: bool,
}

#[cube]
impl Task {
    /// Where the cube's head number `head` is in the queries and in the output.
    pub fn coord(&self, head: usize) -> RowCoord {
        RowCoord { token: self.first.token, head: self.first.head + head }
    }
}

/// Which of the cube's lane groups this unit is in.
#[cube]
pub fn lane_group(#[comptime] geometry: Geometry) -> usize {
    UNIT_POS as usize / comptime![geometry.lanes]
}

/// This unit's index in its lane group.
#[cube]
pub fn group_lane(#[comptime] geometry: Geometry) -> usize {
    UNIT_POS as usize % comptime![geometry.lanes]
}

/// Which of a head's loads is number `step` of `lane`, when `lanes` share the head. It may be past
/// the head's end.
#[cube]
pub fn lane_load(lane: usize, #[comptime] step: usize, #[comptime] lanes: usize) -> usize {
    lane + comptime![step * lanes]
}

/// As [`lane_load`], but `step` and the result count vectors, of which a load may have several.
#[cube]
pub fn lane_vector(
    lane: usize,
    #[comptime] step: usize,
    #[comptime] lanes: usize,
    #[comptime] geometry: Geometry,
) -> usize {
    let per_load = comptime![geometry.vectors_per_load];
    (step / per_load * lanes + lane) * per_load + step % per_load
}
