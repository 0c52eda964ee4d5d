//! Programmatic dependent launch (PDL), on Hopper and later. Within a graph, each of our kernels is
//! launched while the one before it still runs, and waits on the device.

#[cfg(feature = "cuda")]
mod edges;

use super::{assembly::has_ptx, extension::ptx::ptx};
use cubecl::{intrinsic, prelude::*};

/// The first compute capability that has it.
const CAPABILITY: u32 = 90;
const BLACKWELL: u32 = 100;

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

/// Every unit of every kernel must call this before it touches global memory, other than by
/// [`prefetch`].
#[cube]
pub fn await_earlier_kernels() {
    if has_ptx(CAPABILITY) {
        // Compilers take a load from a read-only buffer to be free to move, but not out of a loop.
        while wait() == u32::MAX {}
    }
}

/// For a short kernel between two GEMMs, in place of [`await_earlier_kernels`]. The second then starts on
/// its weights as soon as the first leaves a processor. On Hopper it has one cube for each, so they cannot crowd.
#[cube]
pub fn release_next_and_await_earlier() {
    let (is_hopper_or_later, is_later) = (has_ptx(CAPABILITY), has_ptx(BLACKWELL));
    if comptime![is_hopper_or_later && !is_later] {
        release_next();
    }
    await_earlier_kernels();
}

#[cube]
fn release_next() {
    intrinsic!(|scope| ptx!(scope, "griddepcontrol.launch_dependents;").emit())
}

/// Then lets the next kernel launch. Any sooner, cubes would crowd onto the first processors to come
/// free. It returns a number that no compiler knows to be small.
#[cube]
fn wait() -> u32 {
    intrinsic!(|scope| {
        let text = "griddepcontrol.wait; griddepcontrol.launch_dependents;
             mov.u32 $out, %dynamic_smem_size;";
        ptx!(scope, text).returning()
    })
}

/// Starts to bring `bytes`, a multiple of 16 as `address` is, into the L2 cache. That is coherent, so it
/// does not matter if an earlier kernel has yet to write them. It needs Hopper.
#[cube]
pub fn prefetch(address: u64, bytes: u32) {
    intrinsic!(|scope| {
        ptx!(scope, "cp.async.bulk.prefetch.L2.global [$address], $bytes;", address, bytes).emit()
    })
}
