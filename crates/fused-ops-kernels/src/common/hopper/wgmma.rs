//! The warpgroup's matrix instruction, which multiplies 64 rows straight from shared memory. There a
//! matrix is rows of 128 bytes with the 128-byte swizzle, and a step takes 32 bytes of each.
//!
//! A lane's accumulators are, for each 8 columns, two of its row and then two of the row 8 further on.
//! They may not be touched from [`fence`] until they have been waited for.

use crate::common::{cast::narrow, extension::ptx::ptx, mma::Half, reduce::LaneSet};
use cubecl::{intrinsic, prelude::*};

/// The rows of an instruction.
pub const GROUP_ROWS: usize = 64;
/// In a warpgroup.
pub const GROUP_UNITS: usize = 128;
/// Those that share a row's accumulators.
pub const ROW_LANES: LaneSet = LaneSet { spacing: 1, count: 4 };
/// In a row of 128 bytes.
pub const STEPS: usize = 4;
/// What a step adds to a [`matrix_offset`].
pub const STEP_OFFSET: u32 = 2;

/// How the operands are typed and laid out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operands {
    Fp8,
    Halves(Half),
    /// The left one is in registers, and a row of the right one is one value of K.
    Transposed(Half),
}

impl Operands {
    fn instruction(self, accumulators: usize, adds: bool) -> String {
        let (depth, kind, transposes) = match self {
            Self::Fp8 => (32, "e4m3", ""),
            Self::Halves(half) => (16, half.name(), ", 0, 0"),
            Self::Transposed(half) => (16, half.name(), ", 1"),
        };
        format!(
            "wgmma.mma_async.sync.aligned.m64n{}k{depth}.f32.{kind}.{kind}
             $out, $left, $right, {}, 1, 1{transposes};",
            2 * accumulators,
            u8::from(adds),
        )
    }
}

/// Comes before the first instruction of each group.
#[cube]
pub fn fence() {
    intrinsic!(|scope| ptx!(scope, "wgmma.fence.sync.aligned;").emit())
}

/// Ends a group of instructions.
#[cube]
pub fn commit() {
    intrinsic!(|scope| ptx!(scope, "wgmma.commit_group.sync.aligned;").emit())
}

/// A lane's share of 64 rows.
#[derive(CubeType)]
pub struct Accumulators {
    pub values: Array<f32>,
    #[cube(comptime)]
    pub count: usize,
}

#[cube]
impl Accumulators {
    pub fn zeros(#[comptime] columns: usize) -> Accumulators {
        let count = comptime![columns / 2];
        let mut values = Array::<f32>::new(count);
        #[unroll]
        for index in 0..count {
            values[index] = 0.0;
        }
        Accumulators { values, count }
    }

    /// Starts `left × rightᵀ`, from two [`descriptor`]s, in their place.
    pub fn multiply(&mut self, left: u64, right: u64, #[comptime] operands: Operands) {
        let products = overwrite(left, right, comptime![self.count], operands);
        self.assign(&products);
    }

    /// Starts to add that. `left` is a descriptor, or the four words of a fragment.
    pub fn multiply_add<L: CubePrimitive>(
        &mut self,
        left: L,
        right: u64,
        #[comptime] operands: Operands,
    ) {
        let sums = add::<L>(left, right, &self.registers(), operands);
        self.assign(&sums);
    }

    /// Waits until only the newest `pending` groups may still run.
    pub fn wait(&mut self, #[comptime] pending: usize) {
        let text = comptime![format!("wgmma.wait_group.sync.aligned {pending};")];
        let after = through(text, &self.registers());
        self.assign(&after);
    }

    /// Keeps what computes them before any later instruction of this file.
    pub fn pin(&mut self) {
        let after = through(comptime![String::new()], &self.registers());
        self.assign(&after);
    }

    /// Multiplies each of the lane's two rows by its own factor.
    pub fn scale_rows(&mut self, factors: &Array<f32>) {
        #[unroll]
        for index in 0..self.count {
            self.values[index] *= factors[index / 2 % 2];
        }
    }

    /// Eight from `first` on, rounded to 16 bits, as an instruction's left operand.
    pub fn fragment<F: Float>(&self, #[comptime] first: usize) -> Vector<u32, Const<4>> {
        let mut values = Vector::<f32, Const<8>>::empty();
        #[unroll]
        for index in 0..8usize {
            values.insert(index, self.values[first + index]);
        }
        Vector::<u32, Const<4>>::reinterpret(narrow::<F, Const<8>>(values))
    }

    fn registers(&self) -> Sequence<f32> {
        let mut values = Sequence::<f32>::new();
        #[unroll]
        for index in 0..self.count {
            values.push(self.values[index]);
        }
        values
    }

    fn assign(&mut self, values: &Sequence<f32>) {
        #[unroll]
        for index in 0..self.count {
            self.values[index] = *values.index(index);
        }
    }
}

/// Of a row's 16 columns a lane has two pairs, in `values` from `first` and from `second` on. Neighbours exchange
/// one, so that each has four adjacent columns, and a store fills whole sectors of memory. The whole plane must call.
#[cube]
pub fn adjacent(
    values: &Array<f32>,
    #[comptime] first: usize,
    #[comptime] second: usize,
) -> Vector<f32, Const<4>> {
    let (is_odd, mut four) = (UNIT_POS % 2 == 1, Vector::<f32, Const<4>>::empty());
    #[unroll]
    for index in 0..2usize {
        let (left, right) = (values[first + index], values[second + index]);
        let exchanged = plane_shuffle_xor(select(is_odd, left, right), 1u32);
        four.insert(index, select(is_odd, exchanged, left));
        four.insert(index + 2, select(is_odd, right, exchanged));
    }
    four
}

/// Which four of the 16 columns this lane gets from [`adjacent`].
#[cube]
pub fn own_quad() -> usize {
    (UNIT_POS % 2 * 2 + UNIT_POS / 2 % 2) as usize
}

#[cube]
fn overwrite(
    left: u64,
    right: u64,
    #[comptime] count: usize,
    #[comptime] operands: Operands,
) -> Sequence<f32> {
    intrinsic!(
        |scope| ptx!(scope, operands.instruction(count, false), left, right).returning_many(count)
    )
}

#[cube]
fn add<L: CubePrimitive>(
    left: L,
    right: u64,
    sums: &Sequence<f32>,
    #[comptime] operands: Operands,
) -> Sequence<f32> {
    intrinsic!(|scope| {
        ptx!(scope, operands.instruction(sums.len(), true), left, right).updating(sums)
    })
}

/// Runs `text`, which compilers take to change `values`.
#[cube]
fn through(#[comptime] text: String, values: &Sequence<f32>) -> Sequence<f32> {
    intrinsic!(|scope| ptx!(scope, text).updating(values))
}

/// An address in a descriptor's form: in units of 16 bytes, without the cube's rank in its cluster.
#[cube]
pub fn matrix_offset(address: u32) -> u32 {
    (address & 0x3FFFF) >> 4
}

/// With 1,024 bytes from each eight rows to the next.
#[cube]
pub fn descriptor(offset: u32) -> u64 {
    comptime![(1u64 << 62) | (64u64 << 32)] | u64::cast_from(offset)
}

/// For [`Operands::Transposed`], where the next 64 columns are `panel_bytes` further on.
#[cube]
pub fn panels_descriptor(offset: u32, #[comptime] panel_bytes: usize) -> u64 {
    descriptor(offset + comptime![(panel_bytes as u32 / 16) << 16])
}
