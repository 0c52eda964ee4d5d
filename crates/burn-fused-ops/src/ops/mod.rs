//! The list of ops. Each is a folder with its tensor functions (`mod.rs`), its backend trait
//! (`backend.rs`), that trait for each backend (`cube.rs`, `fallback.rs`, `autodiff.rs`), and what it
//! tells the tuner (`tune.rs`).

pub mod activation;
pub mod attention;
pub mod concat;
pub mod experts;
pub mod gemm;
pub mod kv_cache;
pub mod layer_norm;
pub mod linear;
pub mod quantize;
pub mod rms_norm;
pub mod rope;
pub mod sampling;
pub mod softmax;
pub mod upload;

macro_rules! fused_ops {
    ($($op:ident::$ops:ident,)*) => {
        /// Every fused op on a backend's primitives, for code that is generic over Burn's backends.
        /// Every backend of this crate's features has it, with or without Fusion and Autodiff.
        ///
        /// Each method has the contract of the tensor function that it names, and assumes what that
        /// checks: shapes, dtypes and devices that agree, and no empty tensor. Their arguments are in
        /// [`primitives`](crate::primitives). Later releases add ops, so do not implement these traits.
        ///
        /// ```
        /// use burn::backend::{Dispatch, tensor::FloatTensor};
        /// use burn::tensor::{Device, Tensor};
        /// use burn_fused_ops::{Activation, FusedOps, NormOptions, primitives::MaybeFloat};
        ///
        /// fn gate<B: FusedOps>(input: FloatTensor<B>, weight: FloatTensor<B>) -> FloatTensor<B> {
        ///     let normed = B::rms_norm(input, weight, MaybeFloat::None, NormOptions::new(0.0));
        ///     B::activate(normed, MaybeFloat::None, Activation::SiluAndMul)
        /// }
        ///
        /// let row = |values| Tensor::<1>::from_floats(values, &Device::flex()).into_dispatch();
        /// let gated = gate::<Dispatch>(row([3.0, 3.0]), row([100.0, 2.0]));
        /// assert_eq!(Tensor::<1>::from_dispatch(gated).into_scalar::<f32>(), 200.0);
        /// ```
        pub trait FusedOps: $($op::$ops +)* {}

        impl<B: $($op::$ops +)*> FusedOps for B {}

        /// Each op's own trait.
        pub mod traits {
            $(pub use crate::ops::$op::$ops;)*
        }
    };
}

// An op may use those above it.
fused_ops! {
    upload::UploadOps,
    activation::FusedActivationOps,
    concat::ConcatOps,
    rms_norm::RmsNormOps,
    layer_norm::LayerNormOps,
    sampling::SamplingOps,
    softmax::SoftmaxOps,
    kv_cache::KvCacheOps,
    rope::RopeOps,
    quantize::QuantizeOps,
    attention::AttentionOps,
    gemm::GemmOps,
    linear::LinearOps,
    experts::ExpertsOps,
}
