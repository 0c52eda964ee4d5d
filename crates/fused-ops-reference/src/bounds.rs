//! How far a right result may be from the reference, derived from the number formats.

/// Twice the relative error of one f32 operation.
pub const EPSILON: f64 = f32::EPSILON as f64;

/// The format that a result is rounded to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Format {
    F32,
    F16,
    Bf16,
}

impl Format {
    /// The error of rounding an f32 of this size once. Below the smallest normal f32, a device may
    /// flush to zero.
    pub fn rounding(self, value: f64) -> f64 {
        let (relative, smallest) = match self {
            Self::F32 => (0.0, f32::MIN_POSITIVE.into()),
            Self::F16 => (2f64.powi(-11), 2f64.powi(-25)),
            Self::Bf16 => (2f64.powi(-8), f32::MIN_POSITIVE.into()),
        };
        value.abs() * relative + smallest
    }
}

/// For a probability computed in f32. An exact 0 must stay 0.
///
/// The exponent carries up to four roundings, which the exponential turns into a relative error in
/// proportion to it. The constant covers two exponentials, the sum's tree and the division.
pub fn probability(want: f64, format: Format) -> f64 {
    if want == 0.0 {
        0.0
    } else {
        want * (2.0 * want.ln().abs() + 24.0) * EPSILON + format.rounding(want)
    }
}

/// For an f32 logprob: as [`probability`], with one more rounding, and now an absolute error.
pub fn logprob(want: f64) -> f64 {
    (3.0 * want.abs() + 24.0) * EPSILON
}

/// A true value, and how far an f32 computation of it may stray.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Expected {
    pub value: f64,
    pub slack: f64,
}

impl Expected {
    /// A value that takes no arithmetic.
    pub fn exactly(value: f32) -> Self {
        Self { value: value.into(), slack: 0.0 }
    }

    /// Whether `got` is this value, computed in f32 and rounded once to `format`.
    pub fn admits(&self, got: f32, format: Format) -> bool {
        let close = (f64::from(got) - self.value).abs()
            <= self.slack + format.rounding(self.value.abs() + self.slack);
        if self.value.is_finite() {
            close
        } else {
            f64::from(got) == self.value || got.is_nan() && self.value.is_nan()
        }
    }
}
