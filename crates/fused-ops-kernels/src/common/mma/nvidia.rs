//! NVIDIA's tensor cores.

use super::{Fragment, Two};
use crate::common::extension::ptx::ptx;
use cubecl::{cmma::MmaDefinition, intrinsic, prelude::*};
use half::f16;

type Pair = Vector<f16, Const<2>>;

#[cube]
pub fn multiply_add(row: Fragment, last_row: Fragment, column: Fragment, sums: &mut Array<Two>) {
    let (mut left, mut right) = (Array::<Pair>::new(4usize), Array::<Pair>::new(2usize));
    #[unroll]
    for pair in 0..2usize {
        left[2 * pair] = Pair::reinterpret(row.extract(pair));
        left[2 * pair + 1] = Pair::reinterpret(last_row.extract(pair));
        right[pair] = Pair::reinterpret(column.extract(pair));
    }
    let instruction = MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize);
    instruction.execute_inplace(&left, &right, sums);
}

/// CubeCL's own form of this has a qualifier that `ptxas` accepts only for sm_120.
#[cube]
pub fn multiply_add_fp8(
    row: Fragment,
    last_row: Fragment,
    column: Fragment,
    sums: &mut Array<Two>,
) {
    let (mut rows, mut addends) = (Sequence::<u32>::new(), Sequence::<Two>::new());
    #[unroll]
    for half in 0..2usize {
        rows.push(row.extract(half));
        rows.push(last_row.extract(half));
        addends.push(sums[half]);
    }
    let results = mma_sync("m16n8k32.row.col.f32.e4m3.e4m3.f32", rows, column, addends);
    #[unroll]
    for half in 0..2usize {
        let mut two = Two::empty();
        two.insert(0usize, *results.index(comptime![2 * half]));
        two.insert(1usize, *results.index(comptime![2 * half + 1]));
        sums[half] = two;
    }
}

#[cube]
fn mma_sync(
    #[comptime] form: &str,
    rows: Sequence<u32>,
    column: Fragment,
    addends: Sequence<Two>,
) -> Sequence<f32> {
    intrinsic!(|scope| {
        let text = format!("mma.sync.aligned.{form} $out, $rows, $column, $addends;");
        ptx!(scope, text, rows, column, addends).pure().returning_many(4)
    })
}
