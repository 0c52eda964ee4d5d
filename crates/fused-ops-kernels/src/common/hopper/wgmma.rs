//! The warpgroup's matrix instruction, which multiplies 64 rows straight from shared memory.

use crate::common::extension::ptx::ptx;
use cubecl::{intrinsic, prelude::*};

/// Starts one block's product of the 64 tokens and `outputs` weights at these offsets. Read it
/// only after [`finish`].
#[cube]
pub fn start_product(tokens: u32, weights: u32, #[comptime] outputs: usize) -> Sequence<f32> {
    let mut steps = Sequence::<u64>::new();
    // A step of 32 columns moves a descriptor on by 2.
    #[unroll]
    for step in 0..4u32 {
        steps.push(descriptor(tokens + 2 * step));
        steps.push(descriptor(weights + 2 * step));
    }
    start_steps(steps, outputs)
}

#[cube]
fn start_steps(steps: Sequence<u64>, #[comptime] outputs: usize) -> Sequence<f32> {
    intrinsic!(|scope| {
        let op = format!("wgmma.mma_async.sync.aligned.m64n{outputs}k32.f32.e4m3.e4m3");
        let text = format!(
            "wgmma.fence.sync.aligned;
             {op} $out, $a0, $b0, 0, 1, 1;
             {op} $out, $a1, $b1, 1, 1, 1;
             {op} $out, $a2, $b2, 1, 1, 1;
             {op} $out, $a3, $b3, 1, 1, 1;
             wgmma.commit_group.sync.aligned;"
        );
        let names = ["a0", "b0", "a1", "b1", "a2", "b2", "a3", "b3"];
        let inputs = names.into_iter().zip(steps.iter_cloned());
        let statement = inputs.fold(ptx!(scope, text), |all, (name, one)| all.input(name, &one));
        statement.returning_many(outputs / 2)
    })
}

/// Waits for all products, and returns `values`. What depends on them cannot be moved before it.
#[cube]
pub fn finish(values: Sequence<f32>) -> Sequence<f32> {
    intrinsic!(|scope| ptx!(scope, "wgmma.wait_group.sync.aligned 0;").updating(&values))
}

/// An address in a descriptor's form: in units of 16 bytes, without the cube's rank in its cluster.
#[cube]
pub fn matrix_offset(address: u32) -> u32 {
    (address & 0x3FFFF) >> 4
}

/// Rows of 128 bytes with the 128-byte swizzle, and 1,024 bytes from each eight to the next.
#[cube]
fn descriptor(offset: u32) -> u64 {
    comptime![(1u64 << 62) | (64u64 << 32)] | u64::cast_from(offset)
}
