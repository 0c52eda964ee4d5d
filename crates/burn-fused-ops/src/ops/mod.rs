//! The backend extension, and its implementation for each backend.

mod arguments;
#[cfg(feature = "autodiff")]
mod autodiff;
#[cfg(any(feature = "autodiff", feature = "flex"))]
#[cfg_attr(not(feature = "autodiff"), allow(dead_code))]
mod composed;
#[cfg(feature = "kernels")]
mod cube;
#[cfg(feature = "flex")]
pub(crate) mod flex;
#[cfg(feature = "kernels")]
pub(crate) mod views;

use crate::{Activation, NormOptions, Plan, SoftmaxOptions};
pub(crate) use arguments::*;
use burn::backend::{
    Backend, ExtensionType, backend_extension,
    tensor::{FloatTensor, IntTensor},
};
use burn::tensor::DType;
pub use filter::Filter;

/// The fused ops on a backend's primitives. Call the tensor functions instead, which check what
/// these methods assume, and pass them no empty tensor. Later releases add methods, so do not implement this trait.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// let logits = Tensor::<1>::from_floats([1.0, 2.0], &device).into_dispatch();
/// let filter = Filter::TopK(upload(&[1], &device).into_dispatch());
/// let masked = burn::backend::Dispatch::top_k_top_p(logits, filter, Plan::default());
/// assert_eq!(Tensor::<1>::from_dispatch(masked).try_into_vec_as::<f32>()?, [f32::NEG_INFINITY, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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

    /// [`rms_norm`](crate::rms_norm), into `output` if it can be written.
    #[fusion(dtype = input, shape = input)]
    fn rms_norm(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        #[extension_type] output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> FloatTensor<Self>;

    /// [`add_rms_norm`](crate::add_rms_norm): the norm, then the new residual.
    #[fusion(meta = |input, _, _, _, _| (input.clone(), input.clone()))]
    fn add_rms_norm(
        input: FloatTensor<Self>,
        residual: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        #[extension_type] output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// Any [`Activation`], into `output` if it can be written.
    #[fusion(dtype = input, shape = activation.output_shape(input))]
    fn activate(
        input: FloatTensor<Self>,
        #[extension_type] output: MaybeFloat<Self>,
        activation: Activation,
    ) -> FloatTensor<Self>;

    /// [`concat_mla_k`](crate::concat_mla_k) if `right` has one head, and otherwise
    /// [`concat_mla_absorb_q`](crate::concat_mla_absorb_q).
    #[fusion(dtype = left, shape = crate::mla::joined_shape(left, right))]
    fn concat_heads(left: FloatTensor<Self>, right: FloatTensor<Self>) -> FloatTensor<Self>;

    /// Every method of [`Rope`](crate::nn::Rope).
    #[fusion(meta = |rotated, _, _| rotated.clone())]
    fn rope(
        #[extension_type] rotated: Rotated<Self>,
        #[extension_type] sources: RopeSources<Self>,
        settings: RopeSettings,
    ) -> Rotated<Self>;

    /// [`KvCache::write`](crate::KvCache::write) and [`downcast_fp8`](crate::downcast_fp8). The stores
    /// are written in place, and returned so that Fusion keeps their ops in order.
    #[fusion(meta = |keys, values, _, _, _, _, _| (keys.clone(), values.clone()))]
    fn scatter_kv(
        key_store: IntTensor<Self>,
        value_store: IntTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        ids: IntTensor<Self>,
        layout: StoreLayout,
        placement: Placement,
    ) -> (IntTensor<Self>, IntTensor<Self>);

    /// [`KvCache::gather`](crate::KvCache::gather): the stores, then the keys and the values.
    #[fusion(meta = |keys, values, _, _, shape, dtype| {
        let dense = burn::backend::fusion::custom::TensorSpec::new((*shape).into(), *dtype);
        (keys.clone(), values.clone(), dense.clone(), dense)
    })]
    fn gather_kv(
        key_store: IntTensor<Self>,
        value_store: IntTensor<Self>,
        ids: IntTensor<Self>,
        layout: StoreLayout,
        shape: [usize; 3],
        dtype: DType,
    ) -> (IntTensor<Self>, IntTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);

    /// [`upload_into`](crate::upload_into).
    #[fusion(dtype = target, shape = target)]
    fn upload(target: IntTensor<Self>, values: Vec<i32>) -> IntTensor<Self>;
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
