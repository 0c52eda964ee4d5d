//! Converts a word of four FP8 codes to wider floats. Each conversion is exact, and keeps NaN. They
//! order the four values differently, which does not affect a dot product whose operands are
//! converted alike.

use super::{
    Half,
    extension::ptx::ptx,
    fp8::{decode, is_ieee},
};
use cubecl::{intrinsic, prelude::*};
use half::f16;

/// [`shifted`] gives each value over this.
const SHIFT_GAIN: f32 = 256.0;

/// Two pairs of f16.
pub type Pairs = Vector<u32, Const<2>>;
pub type Halves = Vector<f16, Const<4>>;

/// For tensor cores that keep subnormals. Multiply a product of two by [`pair_gain`].
#[cube]
pub fn pairs(word: u32, #[comptime] converts: bool) -> Pairs {
    if converts {
        let (converted, mut pairs) = (convert(word), Pairs::empty());
        pairs.insert(0usize, *converted.index(0usize));
        pairs.insert(1usize, *converted.index(1usize));
        pairs
    } else {
        shifted(word)
    }
}

/// From the order of a word's bytes to that of its [`pairs`], or back.
#[cube]
pub fn in_pair_order(
    values: Vector<f32, Const<4>>,
    #[comptime] converts: bool,
) -> Vector<f32, Const<4>> {
    let mut ordered = values;
    if comptime![!converts] {
        ordered.insert(1usize, values.extract(2usize));
        ordered.insert(2usize, values.extract(1usize));
    }
    ordered
}

/// As [`pairs`], of the low or the high `half` of two words. A pair has the same byte of each.
#[cube]
pub fn zipped_pairs(
    first: u32,
    second: u32,
    #[comptime] half: usize,
    #[comptime] converts: bool,
) -> Pairs {
    if converts {
        let bytes = comptime![[0x5140u32, 0x7362][half]].runtime();
        pairs(permute(first, second, bytes), true)
    } else {
        let mut zipped = Vector::<u16, Const<2>>::empty();
        zipped.insert(0usize, Vector::<u16, Const<2>>::reinterpret(first).extract(half));
        zipped.insert(1usize, Vector::<u16, Const<2>>::reinterpret(second).extract(half));
        shifted(u32::reinterpret(zipped))
    }
}

/// The low 16 bits of two words as a pair, and their high 16 bits as another. It needs PTX.
#[cube]
pub fn zipped_halves(first: u32, second: u32) -> Pairs {
    let mut pairs = Pairs::empty();
    pairs.insert(0usize, permute(first, second, 0x5410u32));
    pairs.insert(1usize, permute(first, second, 0x7632u32));
    pairs
}

/// CubeCL's own cast takes the word apart and puts it together again first.
#[cube]
fn convert(word: u32) -> Sequence<u32> {
    intrinsic!(|scope| {
        let text = ".reg .b16 low, high; .reg .b32 first, second; .reg .b64 both;
             mov.b32 {low, high}, $word;
             cvt.rn.f16x2.e4m3x2 first, low; cvt.rn.f16x2.e4m3x2 second, high;
             mov.b64 both, {first, second}; mov.b64 $out, both;";
        ptx!(scope, text, word).pure().returning_many(2)
    })
}

#[cube]
fn permute(first: u32, second: u32, bytes: u32) -> u32 {
    intrinsic!(|scope| {
        let text = "prmt.b32 $out, $first, $second, $bytes;";
        ptx!(scope, text, first, second, bytes).pure().returning()
    })
}

pub fn pair_gain(converts: bool) -> f32 {
    if converts { 1.0 } else { SHIFT_GAIN * SHIFT_GAIN }
}

/// Gives no subnormals, which some tensor cores flush to zero.
#[cube]
pub fn halves(word: u32) -> Halves {
    if is_ieee() {
        Halves::reinterpret(shifted(word)) * Halves::new(f16::new(SHIFT_GAIN))
    } else {
        Halves::cast_from(floats(word))
    }
}

#[cube]
pub fn floats(word: u32) -> Vector<f32, Const<4>> {
    if is_ieee() {
        Vector::<f32, Const<4>>::cast_from(halves(word))
    } else {
        let mut values = Vector::<f32, Const<4>>::empty();
        #[unroll]
        for byte in 0..4usize {
            values.insert(byte, decode(word >> (byte * 8) as u32));
        }
        values
    }
}

/// The two 16-bit floats of `word`, and then two zeros.
#[cube]
pub fn floats_of_halves(word: u32, #[comptime] half: Half) -> Vector<f32, Const<4>> {
    let mut values = Vector::<f32, Const<4>>::new(0.0f32);
    #[unroll]
    for index in 0..2usize {
        let bits = (word >> (16 * index) as u32) & 0xFFFF;
        let value = if comptime![half == Half::Bf16] {
            f32::reinterpret(bits << 16)
        } else if is_ieee() {
            f32::cast_from(f16::reinterpret(bits as u16))
        } else {
            let magnitude = bits & 0x7FFF;
            let bias = select(magnitude >= 0x7C00, 224u32 << 23, 112u32 << 23);
            let subnormal = u32::reinterpret(magnitude as f32 / 16_777_216.0);
            let unsigned = select(magnitude < 0x400, subnormal, (magnitude << 13) + bias);
            f32::reinterpret(unsigned | ((bits & 0x8000) << 16))
        };
        values.insert(index, value);
    }
    values
}

/// Lowest byte first, and each over [`ordered_gain`], which a caller folds into its own scale.
#[cube]
pub fn floats_in_order(word: u32, #[comptime] converts: bool) -> Vector<f32, Const<4>> {
    if is_ieee() {
        let halves = Halves::reinterpret(pairs(word, converts));
        in_pair_order(Vector::<f32, Const<4>>::cast_from(halves), converts)
    } else {
        floats(word)
    }
}

#[cube]
pub fn ordered_gain(#[comptime] converts: bool) -> f32 {
    let is_ieee = is_ieee();
    comptime![if is_ieee && !converts { SHIFT_GAIN } else { 1.0 }].runtime()
}

#[cube]
fn shifted(word: u32) -> Pairs {
    let mut pairs = Pairs::empty();
    pairs.insert(0usize, carry_signs(word << 7));
    pairs.insert(1usize, carry_signs(word >> 1));
    pairs
}

/// Each half has a code in bits 7 to 14, which is an f16 but for the sign being one place too low.
/// Adding that bit again carries it to the top. The code of NaN carries into it first, and so ends
/// with a full exponent.
#[cube]
fn carry_signs(bits: u32) -> u32 {
    let codes = bits & 0x7F80_7F80;
    codes + ((codes + 0x0080_0080) & 0x4000_4000)
}
