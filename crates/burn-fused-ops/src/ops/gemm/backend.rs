#![allow(missing_docs, reason = "the types that `ExtensionType` derives have none")]

#[cfg(feature = "fusion")]
use {crate::ops::quantize::rows_metadata, burn::backend::fusion::custom::TensorSpec};

use super::{Fp8Weights, GemmOptions, PackedLayer};
use crate::{
    ops::quantize::{Fp8Rows, QuantizeOps},
    support::{arguments::MaybeInt, error::Error, from_host::flat},
    tune::Plan,
};
use burn::{
    backend::{
        Backend, ExtensionType, backend_extension,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::Shape,
};

/// The backend trait of [`Fp8Linear`](crate::nn::Fp8Linear).
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait GemmOps: Backend + QuantizeOps {
    /// [`Fp8Linear::forward_with`](crate::nn::Fp8Linear::forward_with).
    #[fusion(meta = |input, layer, options| {
        TensorSpec::new(output_shape(&input.shape, layer.dims[0]), options.dtype.unwrap_or(input.dtype))
    })]
    fn fp8_gemm(
        #[extension_type] input: Fp8Rows<Self>,
        #[extension_type] layer: Fp8Layer<Self>,
        options: GemmOptions,
    ) -> FloatTensor<Self>;

    /// [`Fp8Linear::forward_silu_and_mul`](crate::nn::Fp8Linear::forward_silu_and_mul), under a plan of the GEMM.
    #[fusion(meta = |input, layer, _| {
        rows_metadata(output_shape(&input.shape, layer.dims[0] / 2), input.dtype)
    })]
    fn gated_fp8_gemm(
        #[extension_type] input: Fp8Rows<Self>,
        #[extension_type] layer: Fp8Layer<Self>,
        plan: Plan,
    ) -> Fp8Rows<Self> {
        Self::quantize_rows(
            Self::fp8_gemm(input, layer, GemmOptions::default().with_plan(plan)),
            true,
        )
    }
}

/// [`Fp8Weights`], on a backend. Their layout is private.
#[derive(ExtensionType, Debug, Clone)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct Fp8Layer<B: Backend> {
    pub(crate) words: IntTensor<B>,
    pub(crate) scales: IntTensor<B>,
    #[extension_type]
    pub(crate) bias: MaybeInt<B>,
    /// Outputs and inputs.
    pub(crate) dims: [usize; 2],
}

impl<B: Backend> Fp8Layer<B> {
    /// Takes `weights` to `device`.
    ///
    /// # Errors
    /// If they are past the GEMM's limits.
    pub fn new(weights: &Fp8Weights, device: &B::Device) -> Result<Self, Error> {
        let PackedLayer { words, scales, bias, dims } =
            PackedLayer::new(std::slice::from_ref(weights))?;
        let upload = |words: Vec<i32>| B::int_from_data(flat(words), device);
        Ok(Self {
            words: upload(words),
            scales: upload(scales),
            bias: MaybeInt::new(bias.map(upload)),
            dims,
        })
    }
}

pub fn output_shape(input: &Shape, outputs: usize) -> Shape {
    let (mut shape, last) = (input.clone(), input.num_dims() - 1);
    shape[last] = outputs;
    shape
}
