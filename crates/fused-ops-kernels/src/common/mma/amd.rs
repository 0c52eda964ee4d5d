//! AMD's matrix cores, through LLVM's intrinsics.

use super::{Family, Fragment, Half, Mma, Two};
use crate::common::{extension::amd_intrinsic::call, widen::Halves};
use cubecl::prelude::*;
use half::f16;

/// LLVM takes bf16 as its bits.
type Bits = Vector<u16, Const<4>>;
type WideBits = Vector<u16, Const<8>>;
type WideHalves = Vector<f16, Const<8>>;

/// fnuz has an exponent bias of 8 where OCP has 7, so it reads each of our codes as half its value.
pub const FNUZ_GAIN: f32 = 2.0;

const MFMA_F16: &str = "llvm.amdgcn.mfma.f32.16x16x16f16";
const MFMA_BF16: &str = "llvm.amdgcn.mfma.f32.16x16x16bf16.1k";
const WMMA_F16: &str = "llvm.amdgcn.wmma.f32.16x16x16.f16.v8f32.v8f16";
const WMMA_BF16: &str = "llvm.amdgcn.wmma.f32.16x16x16.bf16.v8f32.v8i16";
const MFMA_FP8: &str = "llvm.amdgcn.mfma.f32.16x16x32.fp8.fp8";
const WMMA_FP8: &str = "llvm.amdgcn.wmma.f32.16x16x16.fp8.fp8.v8f32.v2i32";

/// Recodes the two values in a word that fnuz would misread. Our minus zero, 0x80, is its NaN, and our
/// NaN, 0x7F or 0xFF, is a number there.
#[cube]
pub fn to_fnuz(word: u32) -> u32 {
    let magnitudes = word & 0x7F7F_7F7F;
    // Each sum carries into its byte's top bit: the first unless the code is zero, the second if it is NaN.
    let signs = word & (magnitudes + 0x7F7F_7F7F) & 0x8080_8080;
    let nans = ((magnitudes + 0x0101_0101) >> 7) & 0x0101_0101;
    (magnitudes + nans) | signs
}

#[cube]
fn padded<T: CubePrimitive>(fragment: Fragment) -> T {
    let mut words = Vector::<u32, Const<4>>::new(0u32);
    words.insert(0usize, fragment.extract(0usize));
    words.insert(1usize, fragment.extract(1usize));
    T::reinterpret(words)
}

#[cube]
pub fn multiply_add(row: Fragment, column: Fragment, sums: &mut Array<Two>, #[comptime] mma: Mma) {
    let count = comptime![mma.accumulators()];
    let size!(N) = count;
    let mut addend = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..count {
        addend.insert(index, sums[index / 2].extract(index % 2));
    }
    let result = if comptime![matches!(mma, Mma::MfmaF16 | Mma::Halves(Family::Mfma, Half::F16))] {
        let (row, column) = (Halves::reinterpret(row), Halves::reinterpret(column));
        call::<Halves, N>(MFMA_F16, row, column, addend)
    } else if comptime![mma == Mma::Halves(Family::Mfma, Half::Bf16)] {
        call::<Bits, N>(MFMA_BF16, Bits::reinterpret(row), Bits::reinterpret(column), addend)
    } else if comptime![mma == Mma::Halves(Family::Wmma, Half::F16)] {
        let (row, column) = (padded::<WideHalves>(row), padded::<WideHalves>(column));
        call::<WideHalves, N>(WMMA_F16, row, column, addend)
    } else if comptime![mma == Mma::Halves(Family::Wmma, Half::Bf16)] {
        call::<WideBits, N>(WMMA_BF16, padded::<WideBits>(row), padded::<WideBits>(column), addend)
    } else if comptime![mma == Mma::WmmaFp8] {
        call::<Fragment, N>(WMMA_FP8, row, column, addend)
    } else {
        call::<u64, N>(MFMA_FP8, u64::reinterpret(row), u64::reinterpret(column), addend)
    };
    #[unroll]
    for index in 0..comptime![count / 2] {
        let mut two = Two::empty();
        two.insert(0usize, result.extract(comptime![2 * index]));
        two.insert(1usize, result.extract(comptime![2 * index + 1]));
        sums[index] = two;
    }
}
