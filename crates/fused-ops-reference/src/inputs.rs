//! Seeded rows of logits.

use rand::{RngExt, SeedableRng, rngs::StdRng};

/// The shapes of row that take different paths through a kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Logits {
    /// Normal(0, 2) with 16 tokens raised by 10 to 16, as a trained model's row has.
    Peaked,
    /// Normal(0, 2).
    Flat,
    /// A handful of distinct values, with both zeros.
    Tied,
    /// One value.
    Equal,
    /// Two narrow clusters.
    Bimodal,
    /// Flat, with 97% of the tokens at -inf.
    Sparse,
    /// Flat, with half the tokens at the lowest value that f16 has.
    Floored,
}

impl Logits {
    /// Every shape.
    pub const ALL: [Self; 7] = [
        Self::Peaked,
        Self::Flat,
        Self::Tied,
        Self::Equal,
        Self::Bimodal,
        Self::Sparse,
        Self::Floored,
    ];

    /// A row with at least one finite logit.
    pub fn row(self, vocab: usize, seed: u64) -> Vec<f32> {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut row: Vec<f32> = (0..vocab).map(|_| self.logit(rng)).collect();
        match self {
            Self::Peaked => (0..16)
                .for_each(|_| row[rng.random_range(0..vocab)] += rng.random_range(10.0..16.0)),
            Self::Sparse => row[rng.random_range(0..vocab)] = 1.0,
            _ => {}
        }
        row
    }

    fn logit(self, rng: &mut StdRng) -> f32 {
        match self {
            Self::Tied => [-1.5, -0.0, 0.0, 0.25, 2.0][rng.random_range(0..5)],
            Self::Equal => -3.0,
            Self::Bimodal => normal(rng) * 0.01 + if rng.random_bool(0.3) { 5.0 } else { -5.0 },
            Self::Sparse if rng.random_bool(0.97) => f32::NEG_INFINITY,
            Self::Floored if rng.random_bool(0.5) => -65_504.0,
            _ => normal(rng) * 2.0,
        }
    }
}

/// `len` draws from Normal(0, `deviation`).
pub fn noise(len: usize, deviation: f32, seed: u64) -> Vec<f32> {
    let rng = &mut StdRng::seed_from_u64(seed);
    (0..len).map(|_| normal(rng) * deviation).collect()
}

/// A draw from Normal(0, 1), by the Box-Muller transform.
pub fn normal(rng: &mut StdRng) -> f32 {
    let radius = (-2.0 * (1.0 - rng.random::<f32>()).ln()).sqrt();
    radius * (std::f32::consts::TAU * rng.random::<f32>()).cos()
}
