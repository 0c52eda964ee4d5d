#[cfg(feature = "fusion")]
use {crate::ops::gemm::output_shape, burn::backend::fusion::custom::TensorSpec};

use super::{
    LinearOptions,
    fallback::{project, project_gated, project_heads},
};
use crate::{
    ops::activation::{Activation, FusedActivationOps},
    support::arguments::MaybeFloat,
};
use burn::backend::{Backend, backend_extension, tensor::FloatTensor};

/// The backend trait of [`linear`](crate::linear).
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait LinearOps: Backend + FusedActivationOps {
    /// [`linear_with`](crate::linear_with), whose name Burn's own backends have taken.
    #[fusion(meta = |input, weight, _, _| {
        TensorSpec::new(output_shape(&input.shape, weight.shape[0]), input.dtype)
    })]
    #[allow(unused_variables, reason = "only kernels have plans")]
    fn fused_linear(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        #[extension_type] bias: MaybeFloat<Self>,
        options: LinearOptions,
    ) -> FloatTensor<Self> {
        project::<Self>(input, weight, bias)
    }

    /// [`gated_linear`](crate::gated_linear).
    #[fusion(meta = |input, weight, _, _| {
        TensorSpec::new(output_shape(&input.shape, weight.shape[0] / 2), input.dtype)
    })]
    #[allow(unused_variables, reason = "only kernels have plans")]
    fn gated_linear(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        activation: Activation,
        options: LinearOptions,
    ) -> FloatTensor<Self> {
        project_gated::<Self>(input, weight, activation, options)
    }

    /// [`batched_linear`](crate::batched_linear).
    #[fusion(meta = |input, weight, _| {
        TensorSpec::new(output_shape(&input.shape, weight.shape[1]), input.dtype)
    })]
    #[allow(unused_variables, reason = "only kernels have plans")]
    fn batched_linear(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        options: LinearOptions,
    ) -> FloatTensor<Self> {
        project_heads::<Self>(input, weight)
    }
}
