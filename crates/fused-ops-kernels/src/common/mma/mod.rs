//! The instruction layer under the kernels that keep matrix fragments in registers.
//!
//! Every instruction multiplies 16 rows by [`Mma::columns`] columns, and accumulates in f32. A lane
//! supplies a [`Fragment`] of one column, and of the row with the same number, which is its *line*. The
//! lanes of a line each have another *part* of K. The values along K may be in any order, provided
//! that rows and columns share it.
//!
//! | | NVIDIA | AMD |
//! |---|---|---|
//! | A lane's line | `lane / 4`. It also supplies the row 8 further on. | `lane % 16` |
//! | Its part | `lane % 4` | `lane / 16` |
//! | Its accumulator `i` of `n` | Row `line + i / 2 * 8`, column `part * 2 + i % 2` | Row `part * n + i`, column `line` |

mod amd;
mod nvidia;

use super::{
    reduce::LaneSet,
    widen::{Pairs, halves, pair_gain, pairs},
};
use cubecl::{ir::FloatKind, prelude::*};

/// The rows of every instruction.
pub const ROWS: usize = 16;

/// A lane's part of a row or a column: four 16-bit floats, or eight FP8.
pub type Fragment = Pairs;
/// Two adjacent accumulators.
pub type Two = Vector<f32, Const<2>>;

/// A matrix multiply-accumulate (MMA) instruction, with the way that FP8 codes reach it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mma {
    /// NVIDIA's `mma.sync` m16n8k16, on f16.
    Sync {
        /// Widens with the device's own conversion.
        converts: bool,
    },
    /// `mma.sync` m16n8k32, on FP8.
    SyncFp8,
    /// CDNA's MFMA 16×16×16, on f16.
    MfmaF16,
    /// CDNA 3's MFMA 16×16×32, on the fnuz kind of FP8.
    MfmaFnuz,
    /// The same instruction on CDNA 4, where it takes our codes as they are.
    MfmaFp8,
    /// RDNA 4's WMMA 16×16×16, which does too.
    WmmaFp8,
    /// Any of them on 16-bit floats, as they are. RDNA 4's takes twice a `Fragment`, and gets zeros
    /// for the rest.
    Halves(Family, Half),
}

/// Instructions that lay their fragments out alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as their instructions are")]
pub enum Family {
    Sync,
    Mfma,
    Wmma,
}

/// A float of 16 bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Half {
    F16,
    Bf16,
}

impl Half {
    /// If `dtype` is one.
    pub fn of(dtype: ElemType) -> Option<Self> {
        match dtype {
            ElemType::Float(FloatKind::F16) => Some(Self::F16),
            ElemType::Float(FloatKind::BF16) => Some(Self::Bf16),
            _ => None,
        }
    }

    /// In PTX.
    pub(crate) fn name(self) -> &'static str {
        if self == Self::F16 { "f16" } else { "bf16" }
    }
}

impl Mma {
    /// A slower one that any device with this one has. As a plan, it lets that device test the
    /// kernels of older ones.
    pub(crate) fn fallback(self) -> Option<Self> {
        match self {
            Self::SyncFp8 => Some(Self::Sync { converts: true }),
            Self::Sync { converts: true } => Some(Self::Sync { converts: false }),
            Self::MfmaFnuz | Self::MfmaFp8 => Some(Self::MfmaF16),
            _ => None,
        }
    }

    pub(crate) fn family(self) -> Family {
        match self {
            Self::Sync { .. } | Self::SyncFp8 => Family::Sync,
            Self::MfmaF16 | Self::MfmaFnuz | Self::MfmaFp8 => Family::Mfma,
            Self::WmmaFp8 => Family::Wmma,
            Self::Halves(family, _) => family,
        }
    }

    pub(crate) fn is_nvidia(self) -> bool {
        self.family() == Family::Sync
    }

    pub(crate) fn converts(self) -> bool {
        self == Self::Sync { converts: true }
    }

    /// Whether FP8 reaches it as f16.
    fn widens(self) -> bool {
        matches!(self, Self::Sync { .. } | Self::MfmaF16)
    }

    pub(crate) fn lanes(self) -> usize {
        if self.family() == Family::Mfma { 64 } else { 32 }
    }

    pub(crate) fn columns(self) -> usize {
        if self.is_nvidia() { 8 } else { 16 }
    }

    /// The lanes of a line.
    pub(crate) fn parts(self) -> usize {
        self.lanes() / self.columns()
    }

    /// Those lanes, in a plane.
    pub(crate) fn line_lanes(self) -> LaneSet {
        LaneSet {
            spacing: if self.is_nvidia() { 1 } else { ROWS as u32 },
            count: self.parts() as u32,
        }
    }

    /// The rows that a lane supplies, which are also as many as the columns that it accumulates.
    pub(crate) fn lane_rows(self) -> usize {
        ROWS / self.columns()
    }

    /// Of one lane.
    pub(crate) fn accumulators(self) -> usize {
        ROWS * self.columns() / self.lanes()
    }

    /// The words of codes in a [`fragment`].
    pub(crate) fn code_words(self) -> usize {
        if self.widens() { 1 } else { 2 }
    }

    /// What a product of two [`fragment`]s must be multiplied by.
    pub(crate) fn gain(self) -> f32 {
        match self {
            Self::Sync { converts } => pair_gain(converts),
            Self::MfmaFnuz => amd::FNUZ_GAIN * amd::FNUZ_GAIN,
            _ => 1.0,
        }
    }
}

/// On NVIDIA this is PTX's `groupID`.
#[cube]
pub fn line(#[comptime] mma: Mma) -> usize {
    let lane = UNIT_POS as usize % comptime![mma.lanes()];
    if comptime![mma.is_nvidia()] { lane / 4 } else { lane % ROWS }
}

/// On NVIDIA this is PTX's `threadID_in_group`.
#[cube]
pub fn part(#[comptime] mma: Mma) -> usize {
    if comptime![mma.is_nvidia()] {
        UNIT_POS as usize % 4
    } else {
        UNIT_POS as usize % comptime![mma.lanes()] / ROWS
    }
}

/// Number `index` of the fragments that 16 bytes of an operand make. It is exact, and keeps NaN.
#[cube]
pub fn fragment(
    codes: Vector<u32, Const<4>>,
    #[comptime] index: usize,
    #[comptime] mma: Mma,
) -> Fragment {
    if comptime![!mma.widens()] {
        let mut fragment = Fragment::empty();
        #[unroll]
        for word in 0..2usize {
            let own = codes.extract(comptime![2 * index + word]);
            let is_fnuz = comptime![mma == Mma::MfmaFnuz];
            fragment.insert(word, if is_fnuz { amd::to_fnuz(own) } else { own });
        }
        fragment
    } else if comptime![mma.is_nvidia()] {
        pairs(codes.extract(index), comptime![mma.converts()])
    } else {
        // MI200 flushes subnormal operands.
        Fragment::reinterpret(halves(codes.extract(index)))
    }
}

/// `count` accumulators, all zero.
#[cube]
pub fn zero_accumulators(#[comptime] count: usize) -> Array<Two> {
    let mut sums = Array::<Two>::new(comptime![count / 2]);
    #[unroll]
    for index in 0..comptime![count / 2] {
        sums[index] = Two::new(0.0f32);
    }
    sums
}

/// `last_row` is read only where a lane supplies two. The whole plane must call.
#[cube]
pub fn multiply_add(
    row: Fragment,
    last_row: Fragment,
    column: Fragment,
    sums: &mut Array<Two>,
    #[comptime] mma: Mma,
) {
    if comptime![mma.is_nvidia()] {
        nvidia::multiply_add(row, last_row, column, sums, mma);
    } else {
        amd::multiply_add(row, column, sums, mma);
    }
}
