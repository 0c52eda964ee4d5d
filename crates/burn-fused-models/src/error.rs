use burn_fused_ops::Flag;

/// Why a model could not be loaded or run.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing or malformed, or cannot be downloaded.
    #[error("{0}")]
    File(String),
    /// A config is out of range, or asks for something that this crate lacks.
    #[error("{0}")]
    Config(String),
    /// The tensors are not those that the config describes.
    #[error("{0}")]
    Weights(String),
    /// The weights do not fit the device.
    #[error("the model's weights take {:.1} GB, and the device has {:.1} GB", *.needed as f64 / 1e9, *.available as f64 / 1e9)]
    #[non_exhaustive]
    TooLarge {
        /// In bytes.
        needed: u64,
        /// All the device's bytes.
        available: u64,
    },
    /// A prompt or an option is out of range.
    #[error("{0}")]
    Input(String),
    /// The tokenizer or the chat template failed.
    #[error("{0}")]
    Text(String),
    /// A result could not be read from the device.
    #[error("a result cannot be read: {0}")]
    Read(String),
    /// A sequence could not go on.
    #[error(transparent)]
    Flagged(#[from] Flag),
    /// An op refused its input, or the device failed.
    #[error(transparent)]
    Ops(#[from] burn_fused_ops::Error),
}

/// Returns an error of this kind, with this message, unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::error::Error::$kind(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
