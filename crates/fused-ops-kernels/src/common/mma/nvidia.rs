//! NVIDIA's tensor cores. CubeCL's own operation has no FP8 that `ptxas` accepts before sm_120.

use super::{Fragment, Mma, Two};
use crate::common::extension::ptx::ptx;
use cubecl::{intrinsic, prelude::*};

fn form(mma: Mma) -> String {
    let (depth, kind) = match mma {
        Mma::SyncFp8 => (32, "e4m3"),
        Mma::Halves(_, half) => (16, half.name()),
        _ => (16, "f16"),
    };
    format!("m16n8k{depth}.row.col.f32.{kind}.{kind}.f32")
}

#[cube]
pub fn multiply_add(
    row: Fragment,
    last_row: Fragment,
    column: Fragment,
    sums: &mut Array<Two>,
    #[comptime] mma: Mma,
) {
    let (mut rows, mut addends) = (Sequence::<u32>::new(), Sequence::<Two>::new());
    #[unroll]
    for half in 0..2usize {
        rows.push(row.extract(half));
        rows.push(last_row.extract(half));
        addends.push(sums[half]);
    }
    let results = mma_sync(mma, rows, column, addends);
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
    #[comptime] mma: Mma,
    rows: Sequence<u32>,
    column: Fragment,
    addends: Sequence<Two>,
) -> Sequence<f32> {
    intrinsic!(|scope| {
        let text = format!("mma.sync.aligned.{} $out, $rows, $column, $addends;", form(mma));
        ptx!(scope, text, rows, column, addends).pure().returning_many(4)
    })
}
