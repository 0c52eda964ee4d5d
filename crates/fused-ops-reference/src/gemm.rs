//! The blockwise FP8 GEMM, an element at a time.

use crate::{
    bounds::{EPSILON, Expected},
    fp8,
    inputs::normal,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::sync::LazyLock;

/// The columns that share a scale, and the rows of weights that do.
pub const BLOCK: usize = 128;
/// NVIDIA's FP8 instructions on Hopper and Ada cut each addend, and the sum, to 14 bits of the largest.
const STEP_ERROR: f64 = 1.0 / 8192.0;

static VALUES: LazyLock<[f64; 256]> =
    LazyLock::new(|| std::array::from_fn(|code| fp8::decode(code as u8)));

/// Activations or weights, in row-major order.
#[derive(Debug, Clone)]
pub struct Operand {
    /// Rows and columns.
    pub shape: [usize; 2],
    /// e4m3fn bytes.
    pub codes: Vec<u8>,
    /// One for each `height` rows of each block.
    pub scales: Vec<f32>,
    /// 1 for activations, and [`BLOCK`] for weights.
    pub height: usize,
}

/// What the values of a random [`Operand`] are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Values {
    /// Normal(0, 1), with scales from 0 to 1.
    Normal,
    /// Every finite code alike, with scales over many binades.
    AnyCode,
    /// Integers from -4 to 4, with scales of 1, 2 and 4. Sums of their products are exact in any
    /// order, on any device.
    Exact,
}

/// How many bits the sum within a block keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Those of f32, though matrix units may cut where they could round.
    Full,
    /// About 14, in steps of 32 products.
    Hopper,
    /// As many, in steps of 16. That is the model of Microsoft's MMA-Sim, not checked on a card.
    Ada,
}

impl Precision {
    /// Each of them, in order.
    pub const ALL: [Self; 3] = [Self::Full, Self::Hopper, Self::Ada];

    /// The products that the instruction adds to its running sum at once.
    fn step(self) -> usize {
        if self == Self::Ada { 16 } else { 32 }
    }

    /// The column of a block that is added in this `place`. On Ada a step has one word from each of
    /// four 16-byte chunks.
    fn column(self, place: usize) -> usize {
        match self {
            Self::Ada => place / 64 * 64 + place / 4 % 4 * 16 + place / 16 % 4 * 4 + place % 4,
            _ => place,
        }
    }
}

impl Operand {
    /// Each row is a run of one pool of codes, from a place of its own.
    pub fn random(
        shape @ [rows, width]: [usize; 2],
        height: usize,
        values: Values,
        seed: u64,
    ) -> Self {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut draw = |_| match values {
            Values::Normal => fp8::encode(normal(rng).into()),
            Values::AnyCode => rng.random_range(0..0x7F) | rng.random::<u8>() & 0x80,
            Values::Exact => fp8::encode(rng.random_range(-4..=4).into()),
        };
        let drawn: Vec<u8> = (0..1024).map(&mut draw).collect();
        let starts = 16 * rows + 1;
        let pool: Vec<u8> = (0..starts + width).map(|_| drawn[rng.random_range(0..1024)]).collect();
        let mut codes = Vec::with_capacity(rows * width);
        (0..rows)
            .for_each(|_| codes.extend_from_slice(&pool[rng.random_range(0..starts)..][..width]));
        let scale = |_| match values {
            Values::Normal => rng.random(),
            Values::AnyCode => 2f32.powf(rng.random_range(-14.0..-6.0)),
            Values::Exact => 2f32.powi(rng.random_range(0..3)),
        };
        let scales = (0..rows.div_ceil(height) * width.div_ceil(BLOCK)).map(scale).collect();
        Self { shape, codes, scales, height }
    }

    /// A row's blocks, each with its scale.
    pub fn blocks(&self, row: usize) -> impl Iterator<Item = (&[u8], f64)> {
        let width = self.shape[1];
        let scales = &self.scales[row / self.height * width.div_ceil(BLOCK)..];
        self.codes[row * width..][..width]
            .chunks(BLOCK)
            .zip(scales.iter().map(|&scale| scale.into()))
    }
}

/// One element of `activations × weightsᵀ + bias`.
///
/// In f32, a product meets at most a block's additions, the two of its scales, and then those of the
/// totals, which take a block in up to four parts.
pub fn element(
    [activations, weights]: [&Operand; 2],
    [token, output]: [usize; 2],
    bias: f32,
    precision: Precision,
) -> Expected {
    let (mut value, mut size, mut cut) = (f64::from(bias), f64::from(bias).abs(), 0.0);
    let (table, step) = (&*VALUES, precision.step());
    for ((left, left_scale), (right, right_scale)) in
        activations.blocks(token).zip(weights.blocks(output))
    {
        let (scale, mut sum) = (left_scale * right_scale, 0.0f64);
        for first in (0..BLOCK).step_by(step) {
            let mut largest = sum.abs();
            let columns = (first..first + step).map(|place| precision.column(place));
            let mut columns = columns.filter(|&column| column < left.len()).peekable();
            if columns.peek().is_none() {
                continue;
            }
            for column in columns {
                let product = table[usize::from(left[column])] * table[usize::from(right[column])];
                (sum, largest) = (sum + product, largest.max(product.abs()));
                size += (product * scale).abs();
            }
            cut += ((step + 1) as f64 * largest + sum.abs()) * STEP_ERROR * scale.abs();
        }
        value += sum * scale;
    }
    let additions = BLOCK + 4 + 2 * weights.shape[1].div_ceil(BLOCK);
    let slack = size * additions as f64 * EPSILON;
    Expected { value, slack: slack + if precision == Precision::Full { 0.0 } else { cut } }
}
