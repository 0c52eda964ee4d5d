//! Programmatic dependent launch (PDL), on Hopper and later. Within a graph, each of our kernels is
//! launched while the one before it still runs, and waits on the device.

#[cfg(feature = "cuda")]
mod edges;

use super::{assembly::{global_address, has_ptx}, extension::ptx::ptx};
use cubecl::{intrinsic, prelude::*};

/// The first compute capability that has it.
const CAPABILITY: u32 = 90;

/// Makes a launch, whose kernel must call [`await_earlier_kernels`].
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn overlapping(client: &Client, launch: impl FnOnce()) {
    #[cfg(feature = "cuda")]
    if client.is_capturing()
        && super::tensor_cores::ptx_capability(client.properties()) >= Some(CAPABILITY)
    {
        return edges::loosen(client, launch);
    }
    launch();
}

/// Every unit of every kernel must call this or [`await_without_release`] before it touches global memory,
/// other than by [`prefetch`] and [`peek`]. It then lets the next kernel launch. Any sooner was no faster.
#[cube]
pub fn await_earlier_kernels() {
    await_without_release();
    release_next_kernel();
}

#[cube]
pub fn await_without_release() {
    if has_ptx(CAPABILITY) {
        // Compilers take a load from a read-only buffer to be free to move, but not out of a loop.
        while wait() == u32::MAX {}
    }
}

/// The next kernel launches once each cube has called this, or has ended.
#[cube]
pub fn release_next_kernel() {
    if has_ptx(CAPABILITY) {
        release();
    }
}

#[cube]
fn release() {
    intrinsic!(|scope| ptx!(scope, "griddepcontrol.launch_dependents;").emit())
}

/// It returns a number that no compiler knows to be small.
#[cube]
fn wait() -> u32 {
    intrinsic!(|scope| {
        ptx!(scope, "griddepcontrol.wait; mov.u32 $out, %dynamic_smem_size;").returning()
    })
}

/// A word that an earlier kernel may have yet to write, so it serves only to choose what to [`prefetch`]. It
/// leaves nothing in the L1 cache.
#[cube]
pub fn peek(words: &[u32], index: usize) -> u32 {
    load_relaxed(global_address(words) + index as u64 * 4)
}

#[cube]
fn load_relaxed(address: u64) -> u32 {
    intrinsic!(|scope| ptx!(scope, "ld.relaxed.gpu.global.u32 $out, [$address];", address).returning())
}

/// Starts to bring `bytes`, a multiple of 16 as `address` is, into the L2 cache. That is coherent, so it
/// does not matter if an earlier kernel has yet to write them. It needs Hopper.
#[cube]
pub fn prefetch(address: u64, bytes: u32, policy: u64) {
    intrinsic!(|scope| {
        let text = "cp.async.bulk.prefetch.L2.global.L2::cache_hint [$address], $bytes, $policy;";
        ptx!(scope, text, address, bytes, policy).emit()
    })
}
