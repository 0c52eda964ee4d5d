//! Reductions over a cube (block reduce), and over groups of a plane's lanes (warp reduce).
//!
//! The butterfly shuffles are unrolled at a comptime width. CubeCL's own loop over a run-time width
//! is not unrolled, and a narrower width stays right on wider planes.

use super::{CubeShape, assembly::has_ptx, extension::ptx::ptx};
use cubecl::{intrinsic, ir::UIntKind, prelude::*};

/// Up to this many planes, reading all their results is quicker than a second round of shuffles.
const FEW_PLANES: u32 = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Operator {
    Sum,
    Max,
    Min,
}

/// Reduces a value from each unit, and gives every unit the result. The whole cube must call.
#[derive(CubeType)]
pub struct Reducer<T: Numeric> {
    planes: Shared<[T]>,
    #[cube(comptime)]
    cube: CubeShape,
}

#[cube]
impl<T: Numeric> Reducer<T> {
    pub fn new(#[comptime] cube: CubeShape) -> Reducer<T> {
        Reducer::<T> { planes: Shared::new_slice(comptime![cube.planes() as usize]), cube }
    }

    pub fn sum(&mut self, value: T) -> T {
        self.reduce(value, comptime![Operator::Sum])
    }

    pub fn max(&mut self, value: T) -> T {
        self.reduce(value, comptime![Operator::Max])
    }

    pub fn min(&mut self, value: T) -> T {
        self.reduce(value, comptime![Operator::Min])
    }

    fn reduce(&mut self, value: T, #[comptime] operator: Operator) -> T {
        let lanes = comptime![self.cube.lanes];
        let planes = comptime![self.cube.planes()];
        let mut total = reduce_plane::<T>(value, lanes, operator);
        if comptime![planes > 1] {
            let lane = UNIT_POS % lanes;
            if lane == 0 {
                self.planes[(UNIT_POS / lanes) as usize] = total;
            }
            sync_cube();
            if comptime![planes <= FEW_PLANES] {
                total = self.planes[0];
                #[unroll]
                for plane in 1..planes {
                    total = combine::<T>(total, self.planes[plane as usize], operator);
                }
            } else {
                total =
                    select(comptime![operator == Operator::Sum].runtime(), T::from_int(0), total);
                #[unroll(planes / lanes <= 4)]
                for round in 0..comptime![planes.div_ceil(lanes)] {
                    let plane = round * lanes + lane;
                    if plane < planes {
                        total = combine::<T>(total, self.planes[plane as usize], operator);
                    }
                }
                total = reduce_plane::<T>(total, lanes, operator);
            }
            sync_cube();
        }
        total
    }
}

/// Lanes that are evenly spaced in a plane. Both numbers are powers of two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LaneSet {
    pub spacing: u32,
    pub count: u32,
}

#[cube]
fn reduce_plane<T: Numeric>(value: T, #[comptime] count: u32, #[comptime] operator: Operator) -> T {
    let (dtype, has_redux) = (elem_type_of::<T>(), has_ptx(80u32));
    if comptime![has_redux && count == 32 && dtype == ElemType::UInt(UIntKind::U32)] {
        T::cast_from(redux(u32::cast_from(value), operator))
    } else {
        reduce_lanes::<T>(value, comptime![LaneSet { spacing: 1, count }], operator)
    }
}

/// From Ampere on, one instruction reduces a plane's integers.
#[cube]
fn redux(value: u32, #[comptime] operator: Operator) -> u32 {
    intrinsic!(|scope| {
        let name = match operator {
            Operator::Sum => "add",
            Operator::Max => "max",
            Operator::Min => "min",
        };
        ptx!(scope, format!("redux.sync.{name}.u32 $out, $value, -1;"), value).returning()
    })
}

#[cube]
fn reduce_lanes<T: Numeric>(
    value: T,
    #[comptime] lanes: LaneSet,
    #[comptime] operator: Operator,
) -> T {
    let mut total = value;
    #[unroll]
    for step in 0..comptime![lanes.count.ilog2()] {
        total = combine::<T>(
            total,
            plane_shuffle_xor(total, comptime![lanes.spacing << step]),
            operator,
        );
    }
    total
}

/// The whole plane must call.
#[cube]
pub fn max_over<T: Numeric>(value: T, #[comptime] lanes: LaneSet) -> T {
    reduce_lanes::<T>(value, lanes, comptime![Operator::Max])
}

/// The whole plane must call.
#[cube]
pub fn sum_over(value: f32, #[comptime] lanes: LaneSet) -> f32 {
    reduce_lanes::<f32>(value, lanes, comptime![Operator::Sum])
}

/// `value`, which must be the same in all of the plane's groups of `lanes`. Unless an assembler can
/// tell that a branch is uniform, it guards every shuffle behind it. The whole plane must call.
#[cube]
pub fn uniform(value: u32, #[comptime] lanes: u32) -> u32 {
    if comptime![lanes > 1] { plane_broadcast(value, 0u32) } else { value }
}

/// The sum over the earlier lanes of each aligned group of `lanes`, and over all. The whole plane must
/// call.
#[cube]
pub fn group_prefix_sum(value: u32, #[comptime] lanes: u32) -> (u32, u32) {
    let (mut earlier, mut total) = (0u32, value);
    #[unroll]
    for step in 0..comptime![lanes.ilog2()] {
        let other = plane_shuffle_xor(total, 1u32 << step);
        earlier += select(UNIT_POS & (1u32 << step) != 0, other, 0);
        total += other;
    }
    (earlier, total)
}

#[cube]
fn combine<T: Numeric>(left: T, right: T, #[comptime] operator: Operator) -> T {
    match operator {
        Operator::Sum => left + right,
        Operator::Max => max(left, right),
        Operator::Min => min(left, right),
    }
}

/// Of a unit's own vector.
#[cube]
pub fn sum_of<N: Size>(values: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..N::value() {
        sum += values.extract(lane);
    }
    sum
}

/// The sum over each aligned group of `lanes`. The whole plane must call.
#[cube]
pub fn group_sum(value: f32, #[comptime] lanes: u32) -> f32 {
    reduce_plane::<f32>(value, lanes, comptime![Operator::Sum])
}

/// The same for integers.
#[cube]
pub fn group_total(value: u32, #[comptime] lanes: u32) -> u32 {
    reduce_plane::<u32>(value, lanes, comptime![Operator::Sum])
}

/// A reduce-scatter: `count` sums over each aligned group of `lanes`, in few more shuffles than one
/// sum takes. A lane gives its term of sum `index ^ (lane % count)` in `terms[index]`, and gets sum
/// `lane % count`. `count` is a power of two, up to `lanes`. The whole plane must call.
#[cube]
pub fn reduce_scatter_sum(
    terms: &mut Array<f32>,
    #[comptime] count: usize,
    #[comptime] lanes: u32,
) -> f32 {
    #[unroll]
    for step in 0..comptime![count.ilog2()] {
        let half = comptime![count >> (step + 1)];
        #[unroll]
        for index in 0..half {
            terms[index] += plane_shuffle_xor(terms[index + half], comptime![half as u32]);
        }
    }
    let mut total = terms[0];
    #[unroll]
    for step in comptime![count.ilog2()]..comptime![lanes.ilog2()] {
        total += plane_shuffle_xor(total, 1u32 << step);
    }
    total
}

/// As [`group_sum`], for the largest.
#[cube]
pub fn group_max<T: Numeric>(value: T, #[comptime] lanes: u32) -> T {
    reduce_plane::<T>(value, lanes, comptime![Operator::Max])
}

/// A condition that groups of `lanes` may branch on and still exchange values: it is true in the whole
/// plane if it is in any lane. The whole plane must call.
#[cube]
pub fn any_group(condition: bool, #[comptime] lanes: u32) -> bool {
    if comptime![lanes > 1] { plane_any(condition) } else { condition }
}
