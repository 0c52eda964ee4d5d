//! The backend extension, and its implementation for each backend.

#[cfg(feature = "autodiff")]
mod autodiff;
#[cfg(feature = "kernels")]
mod cube;
#[cfg(feature = "flex")]
mod flex;
#[cfg(feature = "kernels")]
pub(crate) mod views;

use crate::{Plan, SoftmaxOptions};
use burn::backend::{
    Backend, ExtensionType, backend_extension,
    tensor::{FloatTensor, IntTensor},
};
pub use filter::Filter;

/// The fused ops on a backend's primitives. Call the tensor functions instead, which check what
/// these methods assume. Later releases add methods, so do not implement this trait.
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait FusedOps: Backend {
    /// [`softmax_with`](crate::softmax_with), on non-empty logits and f32 temperatures.
    #[fusion(dtype = options.output_dtype(logits), shape = logits)]
    fn temperature_softmax(
        logits: FloatTensor<Self>,
        temperature: FloatTensor<Self>,
        options: SoftmaxOptions,
    ) -> FloatTensor<Self>;

    /// [`top_k_top_p`](crate::top_k_top_p), on non-empty logits.
    #[fusion(dtype = logits, shape = logits)]
    fn top_k_top_p(
        logits: FloatTensor<Self>,
        #[extension_type] filter: Filter<Self>,
        plan: Plan,
    ) -> FloatTensor<Self>;
}

#[allow(missing_docs, reason = "the derived metadata type has none")]
mod filter {
    use super::*;

    /// The filters of [`FusedOps::top_k_top_p`]: k in i32, and p in f32.
    #[derive(ExtensionType)]
    #[extension_type(fusion: cfg(feature = "fusion"))]
    pub enum Filter<B: Backend> {
        /// Top-k alone.
        TopK(IntTensor<B>),
        /// Top-p alone.
        TopP(FloatTensor<B>),
        /// Top-k, then top-p.
        Both(IntTensor<B>, FloatTensor<B>),
    }

    impl<B: Backend> Filter<B> {
        pub(crate) fn into_parts(self) -> (Option<IntTensor<B>>, Option<FloatTensor<B>>) {
            match self {
                Self::TopK(k) => (Some(k), None),
                Self::TopP(p) => (None, Some(p)),
                Self::Both(k, p) => (Some(k), Some(p)),
            }
        }
    }
}
