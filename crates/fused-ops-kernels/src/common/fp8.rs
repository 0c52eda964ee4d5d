//! The OCP e4m3fn codec. It works on bits, so a byte means the same on every vendor's device, and
//! on those with no FP8 at all. NVIDIA's conversion gives the same bytes, but for the sign of NaN.

use super::{
    assembly::has_ptx,
    extension::ptx::ptx,
    tensor_cores::FP8_CAPABILITY,
    weight::{INFINITY_BITS, NAN_BITS, SIGN_BIT, from_bits},
};
use cubecl::{intrinsic, prelude::*};

pub const LARGEST: f32 = 448.0;
/// The codes in a word. wgpu has no bytes, so FP8 is kept in 32-bit words everywhere.
pub const WORD: usize = 4;
/// The f32 exponent field of 2^-6, the smallest normal value.
const SMALLEST_EXPONENT: u32 = 127 - 6;
/// The mantissa bits that f32 has and e4m3 lacks.
const DROPPED_BITS: u32 = 20;
const LARGEST_CODE: u32 = 0x7E;
const NAN_CODE: u32 = 0x7F;

/// Converts between `x` and the FP8 code of `x / scale`.
#[derive(CubeLaunch, CubeType)]
pub struct Codec {
    scale: f32,
    reciprocal: f32,
    /// The bits of the magnitude from which `x` saturates.
    limit: u32,
}

impl Codec {
    /// `scale` is from 1e-18 to 1e18, so that no step of the division overflows or underflows.
    pub fn arg(scale: f32) -> CodecLaunch {
        CodecLaunch::new(scale, 1.0 / scale, (LARGEST * scale).to_bits())
    }
}

#[cube]
impl Codec {
    /// For a group's scale: at least 1e-18, and at most the largest f32 over 448.
    pub fn of(scale: f32) -> Codec {
        let limit = min(u32::reinterpret(LARGEST * scale), INFINITY_BITS - 1);
        Codec { scale, reciprocal: 1.0 / scale, limit }
    }

    /// Rounds the f32 quotient once to nearest-even, saturates at 448, and keeps NaN.
    pub fn encode(&self, value: f32) -> u32 {
        let bits = u32::reinterpret(value);
        with_sign_and_nan(self.nearest(from_bits(min(bits & !SIGN_BIT, self.limit))), bits)
    }

    /// [`encode`](Self::encode) of a word of values, lowest byte first.
    pub fn encode_word(&self, values: Vector<f32, Const<WORD>>) -> u32 {
        let mut codes = 0u32;
        if has_ptx(FP8_CAPABILITY) {
            let mut clamped = values;
            #[unroll]
            for byte in 0..WORD {
                clamped
                    .insert(byte, clamp_keeping_nan(values.extract(byte), from_bits(self.limit)));
            }
            codes = self.convert(clamped);
        } else {
            #[unroll]
            for byte in 0..WORD {
                codes |= self.encode(values.extract(byte)) << (byte * 8) as u32;
            }
        }
        codes
    }

    /// The same from the bits of finite values that do not saturate.
    pub fn encode_in_range(&self, bits: Vector<u32, Const<WORD>>) -> u32 {
        if has_ptx(FP8_CAPABILITY) {
            self.convert(Vector::<f32, Const<WORD>>::reinterpret(bits))
        } else {
            self.round_bits(bits)
        }
    }

    fn convert(&self, values: Vector<f32, Const<WORD>>) -> u32 {
        let mut quotients = values;
        #[unroll]
        for byte in 0..WORD {
            quotients.insert(byte, self.divide(values.extract(byte)));
        }
        let (first, second) = (quotients.extract(0usize), quotients.extract(1usize));
        pack(first, second, quotients.extract(2usize), quotients.extract(3usize))
    }

    fn round_bits(&self, bits: Vector<u32, Const<WORD>>) -> u32 {
        let mut codes = 0u32;
        let mut tops = 0u32;
        #[unroll]
        for byte in 0..WORD {
            let (bits, shift) = (bits.extract(byte), (byte * 8) as u32);
            codes |= (self.nearest(from_bits(bits).abs()) & 0xFF) << shift;
            tops |= bits >> 24 << shift;
        }
        codes | (tops & 0x8080_8080)
    }

    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The code is the low byte.
    fn nearest(&self, magnitude: f32) -> u32 {
        let quotient = self.divide(magnitude);
        let exponent = max(u32::reinterpret(quotient) >> 23, SMALLEST_EXPONENT);
        // A float whose last place is one step of the code. Adding the quotient to it does the
        // rounding, and its own low bits supply the code's exponent.
        let adder = exponent * ((1u32 << 23) + 8) + ((DROPPED_BITS << 23) - SMALLEST_EXPONENT * 8);
        u32::reinterpret(from_bits(adder) + quotient)
    }

    /// A true division tests for its slow path, which would be the kernel's bottleneck. Multiplying
    /// by the reciprocal and correcting once rounds as division does, but needs a truly fused
    /// `fma`. In this form it keeps the sign of zero.
    fn divide(&self, value: f32) -> f32 {
        if is_ieee() {
            let estimate = value * self.reciprocal;
            fma(-fma(estimate, self.scale, -value), self.reciprocal, estimate)
        } else {
            value / self.scale
        }
    }
}

#[cube]
fn clamp_keeping_nan(value: f32, limit: f32) -> f32 {
    intrinsic!(|scope| {
        let text = "min.NaN.xorsign.abs.f32 $out, $value, $limit;";
        ptx!(scope, text, value, limit).pure().returning()
    })
}

#[cube]
fn pack(first: f32, second: f32, third: f32, fourth: f32) -> u32 {
    intrinsic!(|scope| {
        let text = ".reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $second, $first;
             cvt.rn.satfinite.e4m3x2.f32 high, $fourth, $third; mov.b32 $out, {low, high};";
        ptx!(scope, text, first, second, third, fourth).pure().returning()
    })
}

/// Whether `fma` is fused and f16 keeps its subnormals, which shader languages do not promise. Their
/// runtimes are those that do not know the device's processors.
#[cube]
pub fn is_ieee() -> comptime_type!(bool) {
    let hardware = comptime::hardware_properties();
    comptime![hardware.num_streaming_multiprocessors.or(hardware.num_cpu_cores).is_some()]
}

/// The code of infinity or NaN, from its bits.
#[cube]
pub fn encode_special(bits: u32) -> u32 {
    with_sign_and_nan(LARGEST_CODE, bits)
}

/// The code of the f32 with these bits, given that of its magnitude if it is a number.
#[cube]
fn with_sign_and_nan(magnitude: u32, bits: u32) -> u32 {
    (select(bits & !SIGN_BIT > INFINITY_BITS, NAN_CODE, magnitude) & 0x7F) | ((bits >> 24) & 0x80)
}

/// The value of the low byte of `code`.
#[cube]
pub fn decode(code: u32) -> f32 {
    let magnitude = code & 0x7F;
    let normal = (magnitude << DROPPED_BITS) + ((SMALLEST_EXPONENT - 1) << 23);
    let finite = select(magnitude < 8, u32::reinterpret(magnitude as f32 / 512.0), normal);
    from_bits(select(magnitude == NAN_CODE, NAN_BITS, finite) | ((code & 0x80) << 24))
}
