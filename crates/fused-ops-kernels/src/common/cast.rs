//! From a tensor's dtype to f32 on the way into a kernel, and the one rounding on the way out.

use super::weight::{INFINITY_BITS, NAN_BITS, SIGN_BIT};
use cubecl::{ir::FloatKind, prelude::*};

/// Exact.
#[cube]
pub fn to_f32<F: Float, N: Size>(values: Vector<F, N>) -> Vector<f32, N> {
    if casts_by_bits::<F>() {
        let bits = Vector::<u32, N>::cast_from(Vector::<u16, N>::reinterpret(values));
        Vector::<f32, N>::reinterpret(bits << Vector::new(16u32))
    } else {
        Vector::<f32, N>::cast_from(values)
    }
}

/// Rounds to nearest, with ties to even.
#[cube]
pub fn narrow<O: Float, N: Size>(values: Vector<f32, N>) -> Vector<O, N> {
    if casts_by_bits::<O>() {
        let mut rounded = Vector::<u16, N>::empty();
        #[unroll]
        for lane in 0..N::value() {
            let bits = u32::reinterpret(values.extract(lane));
            let is_nan = bits & !SIGN_BIT > INFINITY_BITS;
            // LLVM would turn a choice of a constant into one between two bf16.
            let carried = select(is_nan, bits | NAN_BITS, bits + 0x7FFF + ((bits >> 16) & 1));
            rounded.insert(lane, (carried >> 16) as u16);
        }
        Vector::<O, N>::reinterpret(rounded)
    } else {
        Vector::<O, N>::cast_from(values)
    }
}

/// `values` as they would be after a store in `O`.
#[cube]
pub fn rounded<O: Float, N: Size>(values: Vector<f32, N>) -> Vector<f32, N> {
    to_f32::<O, N>(narrow::<O, N>(values))
}

/// Most CPUs have no bf16. LLVM then calls a routine to round to it, and even to carry a loaded value
/// past a branch. libgcc lacks that routine before 13, so there a kernel must hold bf16 only as bits.
#[cube]
fn casts_by_bits<F: Float>() -> comptime_type!(bool) {
    let (dtype, hardware) = (elem_type_of::<F>(), comptime::hardware_properties());
    comptime![dtype == ElemType::Float(FloatKind::BF16) && hardware.num_cpu_cores.is_some()]
}
