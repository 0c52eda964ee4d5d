//! The one rounding on the way out of a kernel.

use super::weight::{INFINITY_BITS, NAN_BITS, SIGN_BIT};
use cubecl::{ir::FloatKind, prelude::*};

/// Rounds to nearest, with ties to even.
#[cube]
pub fn narrow<O: Float, N: Size>(values: Vector<f32, N>) -> Vector<O, N> {
    let dtype = elem_type_of::<O>();
    let hardware = comptime::hardware_properties();
    // Most CPUs have no instruction for this, and the routine that LLVM calls instead is missing
    // from libgcc before 13.
    if comptime![dtype == ElemType::Float(FloatKind::BF16) && hardware.num_cpu_cores.is_some()] {
        let mut rounded = Vector::<u16, N>::empty();
        #[unroll]
        for lane in 0..N::value() {
            let bits = u32::reinterpret(values.extract(lane));
            let is_nan = bits & !SIGN_BIT > INFINITY_BITS;
            let carried = select(is_nan, NAN_BITS, bits + 0x7FFF + ((bits >> 16) & 1));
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
    Vector::<f32, N>::cast_from(narrow::<O, N>(values))
}
