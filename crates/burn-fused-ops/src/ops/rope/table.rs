//! The table of cosines and sines.

use super::Rope;
use crate::support::{
    error::{Error, require, require_buffer, within},
    fault::written,
    from_host::floats,
    setters::setters,
};
use burn::tensor::{DType, Device};
use std::f64::consts::TAU;

/// 1 GiB of f32.
const MAX_TABLE: usize = 1 << 28;

/// Makes a [`Rope`]. Its angles are computed in f64.
///
/// ```
/// use burn_fused_ops::{RopeScaling, nn::RopeConfig};
///
/// let scaling = RopeScaling::Llama3 { factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_positions: 8192 };
/// let config = RopeConfig::new(128, 1024).with_theta(500_000.0).with_scaling(scaling);
/// assert_eq!(config.init(&burn::tensor::Device::flex())?.table().dims(), [1024, 128]);
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct RopeConfig {
    /// How many of a head's columns rotate. Even, and at most the head size.
    pub rotary_dim: usize,
    /// The rows of the table.
    pub max_positions: usize,
    /// The base of the frequencies. 10,000 by default.
    pub theta: f64,
    /// How the frequencies are changed for a longer context.
    pub scaling: RopeScaling,
    /// Pairs columns `(2i, 2i + 1)`, as GPT-J does, and not `(i, i + rotary_dim / 2)`, as NeoX does.
    pub interleaved: bool,
}

/// A checkpoint's `rope_scaling`, as Hugging Face transformers applies it.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::{nn::*, *};
/// # let device = Device::flex();
/// let table = |scaling| RopeConfig::new(2, 5).with_scaling(scaling).init(&device).map(|rope| rope.table());
/// let (plain, stretched) = (table(RopeScaling::None)?, table(RopeScaling::Linear(4.0))?);
/// assert_eq!(stretched.narrow(0, 4, 1).into_data(), plain.narrow(0, 1, 1).into_data());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// The plain frequencies.
    #[default]
    None,
    /// Every frequency divided by this factor.
    Linear(f64),
    /// Long wavelengths are stretched and short ones kept, with a blend between.
    Llama3 {
        /// The stretch.
        factor: f64,
        /// A wavelength above `original_positions` over this is stretched in full.
        low_freq_factor: f64,
        /// A wavelength below `original_positions` over this is kept.
        high_freq_factor: f64,
        /// The context before scaling.
        original_positions: usize,
    },
    /// YaRN.
    Yarn(Yarn),
}

/// The settings of [`RopeScaling::Yarn`].
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::{nn::*, *};
/// # let device = Device::flex();
/// let yarn = Yarn::new(4.0, 256).with_attention_factor(1.0);
/// let rope = RopeConfig::new(64, 1024).with_scaling(RopeScaling::Yarn(yarn)).init(&device)?;
/// assert_eq!(rope.table().dims(), [1024, 64]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Yarn {
    /// The stretch.
    pub factor: f64,
    /// The context before scaling.
    pub original_positions: usize,
    /// A pair that rotates more often than this in that context is kept. 32 by default.
    pub beta_fast: f64,
    /// A pair that rotates less often than this is stretched in full. 1 by default.
    pub beta_slow: f64,
    /// Multiplies the table. `1 + 0.1 ln(factor)` by default.
    pub attention_factor: f64,
    /// Widens the blend to whole pairs. On by default.
    pub truncate: bool,
}

impl Yarn {
    /// The usual settings.
    pub fn new(factor: f64, original_positions: usize) -> Self {
        let attention_factor = 1.0 + 0.1 * factor.max(1.0).ln();
        Self {
            factor,
            original_positions,
            beta_fast: 32.0,
            beta_slow: 1.0,
            attention_factor,
            truncate: true,
        }
    }

    setters!(
        with_beta_fast: beta_fast = f64,
        with_beta_slow: beta_slow = f64,
        with_attention_factor: attention_factor = f64,
        with_truncate: truncate = bool,
    );
}

impl RopeConfig {
    /// Plain RoPE, in the NeoX layout of Hugging Face's Llama. Burn's own is interleaved: see
    /// [`RotaryEncoding`](crate::nn::RotaryEncoding).
    pub fn new(rotary_dim: usize, max_positions: usize) -> Self {
        Self {
            rotary_dim,
            max_positions,
            theta: 10_000.0,
            scaling: RopeScaling::None,
            interleaved: false,
        }
    }

    setters!(with_theta: theta = f64, with_scaling: scaling = RopeScaling, with_interleaved: interleaved = bool);

    /// Builds the table on `device`.
    ///
    /// # Errors
    /// If a setting is out of range, the table would pass 2^28 values, or memory is short.
    pub fn init(&self, device: &Device) -> Result<Rope, Error> {
        self.validate()?;
        require_buffer(self.max_positions * self.rotary_dim, DType::F32, device)?;
        let frequencies: Vec<f64> =
            (0..self.rotary_dim / 2).map(|pair| self.frequency(pair as f64)).collect();
        let gain =
            if let RopeScaling::Yarn(yarn) = self.scaling { yarn.attention_factor } else { 1.0 };
        let mut table = Vec::with_capacity(self.max_positions * self.rotary_dim);
        for position in 0..self.max_positions {
            for wave in [f64::cos, f64::sin] {
                table.extend(
                    frequencies
                        .iter()
                        .map(|frequency| (gain * wave(position as f64 * frequency)) as f32),
                );
            }
        }
        let table = written(floats(table, [self.max_positions, self.rotary_dim], device))?;
        Ok(Rope::from_table(table, self.interleaved))
    }

    fn frequency(&self, pair: f64) -> f64 {
        let dim = self.rotary_dim as f64;
        let plain = self.theta.powf(-2.0 * pair / dim);
        let (factor, stretched_share) = match self.scaling {
            RopeScaling::None => (1.0, 0.0),
            RopeScaling::Linear(factor) => (factor, 1.0),
            RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_positions,
            } => {
                let cycles = original_positions as f64 * plain / TAU;
                // Equal factors leave no band to blend in.
                (
                    factor,
                    if cycles < low {
                        1.0
                    } else if cycles >= high {
                        0.0
                    } else {
                        (high - cycles) / (high - low)
                    },
                )
            }
            RopeScaling::Yarn(yarn) => {
                let pair_with = |cycles: f64| {
                    dim / 2.0 * (yarn.original_positions as f64 / (cycles * TAU)).log(self.theta)
                };
                let (first, last) = (pair_with(yarn.beta_fast), pair_with(yarn.beta_slow));
                let (first, last) =
                    if yarn.truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(dim - 1.0));
                (yarn.factor, (pair - first) / if first == last { 0.001 } else { last - first })
            }
        };
        let share = stretched_share.clamp(0.0, 1.0);
        plain * (1.0 - share + share / factor)
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let Self { rotary_dim, max_positions, .. } = *self;
        require(
            rotary_dim > 0 && rotary_dim.is_multiple_of(2),
            "rotary_dim",
            "an even number above 0",
            rotary_dim,
        )?;
        within("max_positions", max_positions, 1..=MAX_TABLE / rotary_dim)?;
        let above = |name: &'static str, found: f64, least: f64| {
            require(
                found.is_finite() && found > least,
                name,
                format_args!("a finite number above {least}"),
                found,
            )
        };
        above("theta", self.theta, 1.0)?;
        match self.scaling {
            RopeScaling::None => Ok(()),
            RopeScaling::Linear(factor) => above("factor", factor, 0.0),
            RopeScaling::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_positions,
            } => {
                above("factor", factor, 0.0)?;
                above("low_freq_factor", low_freq_factor, 0.0)?;
                let is_ordered =
                    high_freq_factor.is_finite() && high_freq_factor >= low_freq_factor;
                let wanted = format_args!("a finite number, {low_freq_factor} or more");
                require(is_ordered, "high_freq_factor", wanted, high_freq_factor)?;
                above("original_positions", original_positions as f64, 0.0)
            }
            RopeScaling::Yarn(yarn) => {
                above("factor", yarn.factor, 0.0)?;
                above("beta_slow", yarn.beta_slow, 0.0)?;
                above("beta_fast", yarn.beta_fast, 0.0)?;
                above("attention_factor", yarn.attention_factor, 0.0)?;
                above("original_positions", yarn.original_positions as f64, 0.0)
            }
        }
    }
}
