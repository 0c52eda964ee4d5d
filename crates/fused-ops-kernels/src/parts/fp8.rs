//! The OCP e4m3fn codec. It works on bits, so a byte means the same on every vendor's device, and
//! on those with no FP8 at all.

use super::weight::{INFINITY_BITS, NAN_BITS, SIGN_BIT, from_bits};
use cubecl::prelude::*;

const LARGEST_BITS: u32 = 448f32.to_bits();
/// The f32 exponent field of 2^-6, the smallest normal value.
const SMALLEST_EXPONENT: u32 = 127 - 6;
/// The mantissa bits that f32 has and e4m3 lacks.
const DROPPED_BITS: u32 = 20;
const NAN_CODE: u32 = 0x7F;

/// Rounds once to nearest-even, saturates at 448, and keeps NaN.
#[cube]
pub fn encode(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    let magnitude = min(bits & !SIGN_BIT, LARGEST_BITS);
    let exponent = max(magnitude >> 23, SMALLEST_EXPONENT);
    // A float whose last place is one step of the code. Adding the magnitude to it does the
    // rounding, and its own low bits supply the code's exponent.
    let adder = exponent * ((1u32 << 23) + 8) + ((DROPPED_BITS << 23) - SMALLEST_EXPONENT * 8);
    let code = u32::reinterpret(from_bits(adder) + from_bits(magnitude)) & 0x7F;
    select(bits & !SIGN_BIT > INFINITY_BITS, NAN_CODE, code) | ((bits >> 24) & 0x80)
}

/// The value of the low byte of `code`.
#[cube]
pub fn decode(code: u32) -> f32 {
    let magnitude = code & 0x7F;
    let normal = (magnitude << DROPPED_BITS) + ((SMALLEST_EXPONENT - 1) << 23);
    let finite = select(magnitude < 8, u32::reinterpret(magnitude as f32 / 512.0), normal);
    from_bits(select(magnitude == NAN_CODE, NAN_BITS, finite) | ((code & 0x80) << 24))
}
