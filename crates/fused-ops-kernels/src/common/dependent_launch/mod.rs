//! Programmatic dependent launch (PDL), on Hopper and later. Within a graph, each of our kernels is
//! launched while the one before it still runs, and waits on the device.

#[cfg(feature = "cuda")]
mod edges;

use super::{
    assembly::{global_address, has_ptx},
    extension::ptx::ptx,
};
use cubecl::{intrinsic, prelude::*};

/// The first compute capability that has it.
const CAPABILITY: u32 = 90;

/// Makes a launch, whose kernel must call [`await_earlier_kernels`]. Unless it `overlaps`, it starts on an idle
/// device, which spreads its cubes evenly.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn launch_after(client: &Client, overlaps: bool, launch: impl FnOnce()) {
    #[cfg(feature = "cuda")]
    if overlaps
        && client.is_capturing()
        && super::tensor_cores::ptx_capability(client.properties()) >= Some(CAPABILITY)
    {
        return edges::loosen(client, launch);
    }
    launch();
}

/// Every unit of every kernel must call this before it touches global memory, other than by [`peek`] and the
/// prefetches.
#[cube]
pub fn await_earlier_kernels() {
    if has_ptx(CAPABILITY) {
        // Compilers take a load from a read-only buffer to be free to move, but not out of a loop.
        while wait() == u32::MAX {}
    }
}

/// Then lets the next kernel launch. Any sooner was no faster. It returns a number that no compiler knows to be
/// small.
#[cube]
fn wait() -> u32 {
    intrinsic!(|scope| {
        let text = "griddepcontrol.wait; griddepcontrol.launch_dependents;
             mov.u32 $out, %dynamic_smem_size;";
        ptx!(scope, text).returning()
    })
}

/// A word that an earlier kernel may have yet to write, so it serves only to choose what to [`prefetch`]. It
/// leaves nothing in the L1 cache.
#[cube]
pub fn peek<T: Numeric>(words: &[T], index: usize) -> u32 {
    load_relaxed(global_address::<T>(words) + index as u64 * 4)
}

#[cube]
fn load_relaxed(address: u64) -> u32 {
    intrinsic!(
        |scope| ptx!(scope, "ld.relaxed.gpu.global.u32 $out, [$address];", address).returning()
    )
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

/// The same for the line that has a word, if `words` has that one.
#[cube]
pub fn prefetch_word<T: Numeric>(words: &[T], index: usize, len: usize) {
    if has_ptx(CAPABILITY) {
        if index < len {
            prefetch_line(global_address::<T>(words) + index as u64 * 4);
        }
    }
}

#[cube]
fn prefetch_line(address: u64) {
    intrinsic!(|scope| ptx!(scope, "prefetch.global.L2 [$address];", address).emit())
}
