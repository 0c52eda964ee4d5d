//! Inline PTX that several ops share. Shared memory is addressed by its 32-bit addresses.

use super::{TensorCores, extension::ptx::ptx};
use cubecl::{intrinsic, prelude::*};

#[cube]
pub fn global_address<T: CubePrimitive>(buffer: &[T]) -> u64 {
    address_in::<T>("global", buffer.as_ptr())
}

#[cube]
pub fn shared_address<T: CubePrimitive>(buffer: &[T]) -> u32 {
    address_in::<T>("shared", buffer.as_ptr()) as u32
}

#[cube]
fn address_in<T: CubePrimitive>(#[comptime] space: &str, pointer: *const T) -> u64 {
    intrinsic!(|scope| {
        let statement = ptx!(scope, format!("cvta.to.{space}.u64 $out, $pointer;"));
        statement.pointer("pointer", &pointer).pure().returning()
    })
}

#[cube]
pub fn load_shared(address: u32) -> f32 {
    intrinsic!(|scope| ptx!(scope, "ld.shared.f32 $out, [$address];", address).returning())
}

/// `fetch_add` on a word of shared memory. Under NVRTC CubeCL's own takes a generic address, which is
/// slower.
#[cube]
pub fn add_shared(words: &Shared<[Atomic<u32>]>, index: u32, value: u32) -> u32 {
    let device = comptime::device_properties().comptime();
    if comptime![TensorCores::of(&device).fp8] {
        add_at(shared_address::<Atomic<u32>>(words) + 4 * index, value)
    } else {
        words[index as usize].fetch_add(value)
    }
}

#[cube]
fn add_at(address: u32, value: u32) -> u32 {
    intrinsic!(|scope| {
        ptx!(scope, "atom.shared.add.u32 $out, [$address], $value;", address, value).returning()
    })
}
