//! Asynchronous copies between global and shared memory.

use crate::common::extension::ptx::ptx;
use cubecl::{intrinsic, prelude::*};

/// One lane arrives at `barrier`, has it wait for `expected` bytes, and starts a TMA bulk copy of
/// `bytes`, which may be 0. In a cluster the copy is multicast to each cube in the mask `cubes`. The
/// whole plane must call.
///
/// What `is_read_once` leaves the L2 cache first. Other copies take no cache hint, since even the default one slows
/// the reads of lines that many cubes want at once.
#[cube]
#[allow(clippy::too_many_arguments, reason = "the instruction's own")]
pub fn bulk(
    target: u32,
    source: u64,
    bytes: u32,
    barrier: u32,
    expected: u32,
    cubes: u32,
    #[comptime] is_read_once: bool,
    #[comptime] multicasts: bool,
) {
    intrinsic!(|scope| {
        let (kind, mask) = if multicasts { (".multicast::cluster", ", cubes") } else { ("", "") };
        let (hint, policy) = if is_read_once { (".L2::cache_hint", ", policy") } else { ("", "") };
        let text = format!(
            ".reg .pred leads, copies; .reg .b16 cubes; .reg .b64 policy; elect.sync _|leads, -1;
             setp.ne.and.u32 copies, $bytes, 0, leads; cvt.u16.u32 cubes, $cubes;
             createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
             @leads mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $expected;
             @copies cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes{kind}{hint}
                 [$target], [$source], $bytes, [$barrier]{mask}{policy};"
        );
        ptx!(scope, text, target, source, bytes, barrier, expected, cubes).emit()
    })
}

/// Starts a copy of 16 bytes by this unit (`cp.async`). It reads only the first `valid` of them, and
/// fills the rest with zeros. Give it no L2 cache hint: `ptxas` before 13.4 turns that into an illegal
/// instruction.
#[cube]
pub fn chunk(target: u32, source: u64, valid: u32) {
    copy_chunk(target, source, valid, ".L2::128B");
}

/// The same with no prefetch of the rest of the line, which is faster where all of a long row is copied at once.
#[cube]
pub fn chunk_of_row(target: u32, source: u64, valid: u32) {
    copy_chunk(target, source, valid, "");
}

#[cube]
fn copy_chunk(target: u32, source: u64, valid: u32, #[comptime] prefetch: &str) {
    intrinsic!(|scope| {
        let text = format!("cp.async.cg.shared.global{prefetch} [$target], [$source], 16, $valid;");
        ptx!(scope, text, target, source, valid).emit()
    })
}

/// The same for four bytes.
#[cube]
pub fn word(target: u32, source: u64) {
    intrinsic!(|scope| {
        ptx!(scope, "cp.async.ca.shared.global [$target], [$source], 4;", target, source).emit()
    })
}

/// Arrives at `barrier` once all of this unit's [`chunk`]s and [`word`]s so far have landed.
#[cube]
pub fn arrive_after_chunks(barrier: u32) {
    intrinsic!(|scope| {
        ptx!(scope, "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$barrier];", barrier).emit()
    })
}

#[cube]
pub fn await_chunks() {
    intrinsic!(|scope| ptx!(scope, "cp.async.wait_all;").emit())
}

/// Ends a group of this unit's [`chunk`]s.
#[cube]
pub fn commit_chunks() {
    intrinsic!(|scope| ptx!(scope, "cp.async.commit_group;").emit())
}

/// Waits until only the newest `pending` of those groups may still run.
#[cube]
pub fn await_commits(#[comptime] pending: u32) {
    intrinsic!(|scope| ptx!(scope, format!("cp.async.wait_group {pending};")).emit())
}

/// Starts a TMA bulk copy from shared to global memory.
#[cube]
pub fn bulk_store(target: u64, source: u32, bytes: u32) {
    intrinsic!(|scope| {
        let text = "cp.async.bulk.global.shared::cta.bulk_group [$target], [$source], $bytes;
             cp.async.bulk.commit_group;";
        ptx!(scope, text, target, source, bytes).emit()
    })
}

/// Waits until the [`bulk_store`]s of the plane have read their sources, or with `fully` have ended.
/// The whole plane must call.
#[cube]
pub fn await_stores(#[comptime] fully: bool) {
    intrinsic!(|scope| {
        let extent = if fully { "" } else { ".read" };
        ptx!(scope, format!("cp.async.bulk.wait_group{extent} 0; bar.warp.sync -1;")).emit()
    })
}

/// Stores 16 by 16 values of 16 bits (`stmatrix`). `words` are a lane's accumulators in pairs, and
/// `address` is that of row `lane % 16`, from column `lane / 16 * 8`. The whole plane must call.
#[cube]
pub fn store_fragment(address: u32, words: Vector<u32, Const<4>>) {
    intrinsic!(|scope| {
        let text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$address], $words;";
        ptx!(scope, text, address, words).emit()
    })
}
