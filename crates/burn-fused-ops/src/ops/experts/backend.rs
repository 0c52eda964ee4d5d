#![allow(missing_docs, reason = "the types that `ExtensionType` derives have none")]

#[cfg(feature = "fusion")]
use {
    crate::support::check::as_matrix,
    burn::{backend::fusion::custom::TensorSpec, tensor::DType},
};

use super::{ExpertsOptions, RoutingConfig};
use crate::{
    ops::{activation::Activation, gemm::Fp8Layer, quantize::Fp8Rows},
    support::arguments::MaybeFloat,
};
use burn::backend::{
    Backend, ExtensionType, backend_extension,
    tensor::{FloatTensor, IntTensor},
};

/// The backend trait of [`route`](crate::route) and [`Experts`](crate::nn::Experts).
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait ExpertsOps: Backend {
    /// [`route`](crate::route), whose bias is in f32. It returns the ids, then the weights.
    #[fusion(meta = |logits, _, config| {
        let shape = [as_matrix(&logits.shape)[0], config.top_k];
        (TensorSpec::new(shape.into(), DType::I32), TensorSpec::new(shape.into(), DType::F32))
    })]
    fn route(
        logits: FloatTensor<Self>,
        #[extension_type] bias: MaybeFloat<Self>,
        config: RoutingConfig,
    ) -> (IntTensor<Self>, FloatTensor<Self>);

    /// [`Experts::forward_routed`](crate::nn::Experts::forward_routed), on the weights of
    /// [`Experts::new`](crate::nn::Experts::new).
    #[fusion(meta = |input, _, _, _| input.clone())]
    fn mix_experts(
        input: FloatTensor<Self>,
        gate_up: FloatTensor<Self>,
        down: FloatTensor<Self>,
        #[extension_type] mixture: Mixture<Self>,
    ) -> FloatTensor<Self>;

    /// The same in FP8. A layer has each projection of each expert in turn, padded to a multiple of 128
    /// outputs.
    #[fusion(meta = |input, _, _, _| TensorSpec::new(input.shape.clone(), input.dtype))]
    fn mix_fp8_experts(
        #[extension_type] input: Fp8Rows<Self>,
        #[extension_type] gate_up: Fp8Layer<Self>,
        #[extension_type] down: Fp8Layer<Self>,
        #[extension_type] mixture: Mixture<Self>,
    ) -> FloatTensor<Self>;
}

/// What [`ExpertsOps::mix_experts`] takes besides its operands.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct Mixture<B: Backend> {
    /// `[tokens, top_k]`, in i32.
    pub ids: IntTensor<B>,
    /// The same in f32.
    pub weights: FloatTensor<B>,
    /// A shared expert's output, of the input's shape.
    #[extension_type]
    pub shared: MaybeFloat<B>,
    /// The experts, the width of a token, and the width of an expert's gate.
    pub sizes: [usize; 3],
    /// The gate.
    pub activation: Activation,
    /// The settings.
    pub options: ExpertsOptions,
}
