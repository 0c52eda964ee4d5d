//! Asynchronous copies from global to shared memory.

use crate::common::extension::ptx::ptx;
use cubecl::{intrinsic, prelude::*};

/// One lane arrives at `barrier`, has it wait for `expected` bytes, and starts a TMA bulk copy of
/// `bytes`, which may be 0. In a cluster the copy is multicast to each cube in the mask `cubes`. The
/// whole plane must call.
#[cube]
pub fn bulk(
    target: u32,
    source: u64,
    bytes: u32,
    barrier: u32,
    expected: u32,
    cubes: u32,
    #[comptime] multicasts: bool,
) {
    intrinsic!(|scope| {
        let (kind, mask) = if multicasts { (".multicast::cluster", ", cubes") } else { ("", "") };
        let text = format!(
            ".reg .pred leads, copies; .reg .b16 cubes; elect.sync _|leads, -1;
             setp.ne.and.u32 copies, $bytes, 0, leads; cvt.u16.u32 cubes, $cubes;
             @leads mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $expected;
             @copies cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes{kind}
                 [$target], [$source], $bytes, [$barrier]{mask};"
        );
        ptx!(scope, text, target, source, bytes, barrier, expected, cubes).emit()
    })
}
