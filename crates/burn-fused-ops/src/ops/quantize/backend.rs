#![allow(missing_docs, reason = "the types that `ExtensionType` derives have none")]

use crate::{ops::rms_norm::NormOptions, support::check::as_matrix};
#[cfg(feature = "fusion")]
use burn::backend::fusion::custom::TensorSpec;
use burn::{
    backend::{
        Backend, ExtensionType, backend_extension,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::{DType, Shape},
};
use fused_ops_kernels::common::blocks::Layout;

/// The backend trait of the ops that make [`Fp8Activations`](crate::Fp8Activations).
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait QuantizeOps: Backend {
    /// [`quantize_fp8`](crate::quantize_fp8), or if `gated`, [`silu_and_mul_fp8`](crate::silu_and_mul_fp8).
    #[fusion(meta = |input, gated| rows_metadata(quantized_shape(&input.shape, *gated), input.dtype))]
    fn quantize_rows(input: FloatTensor<Self>, gated: bool) -> Fp8Rows<Self>;

    /// [`rms_norm_fp8`](crate::rms_norm_fp8).
    #[fusion(meta = |input, _, _| rows_metadata(input.shape.clone(), input.dtype))]
    fn quantize_norm(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        options: NormOptions,
    ) -> Fp8Rows<Self>;

    /// [`add_rms_norm_fp8`](crate::add_rms_norm_fp8). It also returns the new residual.
    #[fusion(meta = |input, _, _, _| (rows_metadata(input.shape.clone(), input.dtype), input.clone()))]
    fn quantize_add_norm(
        input: FloatTensor<Self>,
        residual: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        options: NormOptions,
    ) -> (Fp8Rows<Self>, FloatTensor<Self>);

    /// [`Fp8Linear::from_weight`](crate::nn::Fp8Linear::from_weight): the codes, and the bits of the
    /// scales. Their layout is private.
    #[fusion(meta = |weight| weights_metadata(&weight.shape))]
    fn quantize_weights(weight: FloatTensor<Self>) -> (IntTensor<Self>, IntTensor<Self>);
}

/// [`Fp8Activations`](crate::Fp8Activations), on a backend. Their layout is private.
#[derive(ExtensionType, Debug, Clone)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct Fp8Rows<B: Backend> {
    pub(crate) words: IntTensor<B>,
    pub(crate) scales: FloatTensor<B>,
    pub(crate) shape: Shape,
    /// The one that they came from.
    pub(crate) dtype: DType,
}

impl<B: Backend> Fp8Rows<B> {
    pub(crate) fn layout(&self) -> Layout {
        layout_of(&self.shape)
    }
}

pub(super) fn layout_of(shape: &Shape) -> Layout {
    Layout::activations(as_matrix(shape))
}

#[cfg(any(feature = "kernels", feature = "fusion"))]
pub(super) fn quantized_shape(input: &Shape, gated: bool) -> Shape {
    use crate::ops::activation::Activation;
    if gated { Activation::SiluAndMul.output_shape(input) } else { input.clone() }
}

#[cfg(feature = "fusion")]
pub fn rows_metadata(shape: Shape, dtype: DType) -> Fp8RowsMetadata {
    let layout = layout_of(&shape);
    let words = TensorSpec::new([layout.codes() / size_of::<i32>()].into(), DType::I32);
    Fp8RowsMetadata {
        words,
        scales: TensorSpec::new([layout.scales()].into(), DType::F32),
        shape,
        dtype,
    }
}

#[cfg(feature = "fusion")]
fn weights_metadata(shape: &Shape) -> (TensorSpec, TensorSpec) {
    let layout = Layout::weights(as_matrix(shape));
    let lengths = [layout.codes() / size_of::<i32>(), layout.scales()];
    lengths.map(|len| TensorSpec::new([len].into(), DType::I32)).into()
}
