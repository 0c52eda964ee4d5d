//! Inline PTX that several ops share. Shared memory is addressed by its 32-bit addresses.

use super::{extension::ptx::ptx, tensor_cores::ptx_capability};
use cubecl::{intrinsic, prelude::*};

/// Whether the device takes inline PTX, and has at least this compute capability.
#[cube]
pub fn has_ptx(#[comptime] capability: u32) -> comptime_type!(bool) {
    let device = comptime::device_properties().comptime();
    comptime![ptx_capability(&device) >= Some(capability)]
}

/// `value`, hidden from LLVM. That would otherwise compute what depends on it early or only once, and hold
/// the results in registers that the assembler then spills.
#[cube]
pub fn opaque(value: u32) -> u32 {
    if has_ptx(0u32) { moved(value) } else { value }
}

#[cube]
fn moved(value: u32) -> u32 {
    intrinsic!(|scope| ptx!(scope, "mov.b32 $out, $value;", value).returning())
}

/// For a copy through the L2 cache. What `is_read_once` leaves it first, so that a stream of weights does not
/// push out the code and the operands of the short kernels after it.
#[cube]
pub fn eviction_policy(is_read_once: bool) -> u64 {
    select(is_read_once, create_policy("evict_first"), create_policy("evict_normal"))
}

#[cube]
fn create_policy(#[comptime] priority: &str) -> u64 {
    intrinsic!(|scope| {
        ptx!(scope, format!("createpolicy.fractional.L2::{priority}.b64 $out, 1.0;"))
            .pure()
            .returning()
    })
}

/// For PTX that writes there.
#[cube]
pub fn output_address<T: CubePrimitive>(buffer: &[T]) -> u64 {
    written_address::<T>(buffer.as_ptr())
}

#[cube]
fn written_address<T: CubePrimitive>(pointer: *const T) -> u64 {
    intrinsic!(|scope| {
        let statement = ptx!(scope, "cvta.to.global.u64 $out, $pointer;");
        statement.pointer("pointer", &pointer).writing().returning()
    })
}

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

#[cube]
pub fn load_shared_words(address: u32) -> Sequence<u32> {
    intrinsic!(|scope| ptx!(scope, "ld.shared.v4.u32 $out, [$address];", address).returning_many(4))
}

#[cube]
pub fn store_shared_words(address: u32, words: Vector<u32, Const<4>>) {
    intrinsic!(|scope| ptx!(scope, "st.shared.v4.u32 [$address], $words;", address, words).emit())
}

#[cube]
pub fn store_shared(address: u32, word: u32) {
    intrinsic!(|scope| ptx!(scope, "st.shared.u32 [$address], $word;", address, word).emit())
}

/// `fetch_add` on a word of shared memory. Under NVRTC CubeCL's own takes a generic address, which is
/// slower.
#[cube]
pub fn add_shared(words: &Shared<[Atomic<u32>]>, index: u32, value: u32) -> u32 {
    if has_ptx(0u32) {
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
