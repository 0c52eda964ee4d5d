use burn::tensor::{DType, Device};
use std::{fmt::Display, ops::RangeInclusive};

/// Why outside input was refused. The call that returns it has changed nothing.
///
/// ```
/// # use burn_fused_ops::*;
/// let error = Request::default().with_top_p(-1.0).validate().unwrap_err();
/// assert!(matches!(error, Error::InvalidSetting { name: "top_p", .. }));
/// assert_eq!(error.to_string(), "invalid top_p: wanted 0 or more, found -1");
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of its range, or beyond what the sampler was built for.
    #[error("invalid {name}: wanted {wanted}, found {found}")]
    #[non_exhaustive]
    InvalidSetting {
        /// The field or argument.
        name: &'static str,
        /// What it may be.
        wanted: String,
        /// What it was.
        found: String,
    },
    /// The device cannot do what was asked, or failed.
    #[error("{0}")]
    Device(String),
    /// A checkpoint cannot be read, or a tensor in it is not what was asked for.
    #[error("{0}")]
    Checkpoint(String),
    /// A tuning cache cannot be merged, or the kernel cache cannot be turned on.
    #[error("{0}")]
    Cache(String),
}

impl Error {
    pub(crate) fn device(cause: impl Display) -> Self {
        Self::Device(cause.to_string())
    }
}

/// Refuses the setting `name` unless it is `valid`.
pub(crate) fn require(
    valid: bool,
    name: &'static str,
    wanted: impl Display,
    found: impl Display,
) -> Result<(), Error> {
    if valid {
        return Ok(());
    }
    Err(Error::InvalidSetting { name, wanted: wanted.to_string(), found: found.to_string() })
}

/// Returns `found`, if it is in `range`.
pub(crate) fn within(
    name: &'static str,
    found: usize,
    range: RangeInclusive<usize>,
) -> Result<usize, Error> {
    let wanted = format_args!("{} to {}", range.start(), range.end());
    require(range.contains(&found), name, wanted, found).map(|()| found)
}

pub(crate) fn require_temperature(temperature: f32) -> Result<(), Error> {
    require(is_temperature(temperature), "temperature", "a finite number, 0 or more", temperature)
}

pub(crate) fn is_temperature(temperature: f32) -> bool {
    temperature.is_finite() && temperature >= 0.0
}

pub(crate) fn require_top_p(top_p: f32) -> Result<(), Error> {
    require(top_p >= 0.0, "top_p", "0 or more", top_p)
}

pub(crate) fn require_dtype(dtype: DType, device: &Device) -> Result<(), Error> {
    let usable =
        matches!(dtype, DType::F32 | DType::F16 | DType::BF16) && device.supports_dtype(dtype);
    let wanted = "one of f32, f16 and bf16 that the device has";
    require(usable, "dtype", wanted, format_args!("{dtype:?}"))
}

pub(crate) fn require_addressable(elements: usize, device: &Device) -> Result<(), Error> {
    let addresses = crate::plan::hardware(device).map(|hardware| hardware.addresses(elements));
    addresses.transpose().map(drop).map_err(Error::device)
}
