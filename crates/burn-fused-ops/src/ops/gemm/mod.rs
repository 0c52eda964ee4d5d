//! The FP8 GEMM, with blockwise scales and a fused bias.

#[cfg(feature = "autodiff")]
mod autodiff;
mod backend;
#[cfg(feature = "kernels")]
mod cube;
#[cfg(feature = "flex")]
mod fallback;
mod tune;
mod weights;

pub use backend::{Fp8Layer, GemmOps, output_shape};
#[cfg(feature = "flex")]
pub use fallback::products;
pub use tune::unwritten;
pub use weights::{Fp8Weights, PackedLayer, padded_bias};

use crate::{
    ops::quantize::Fp8Activations,
    support::{
        arguments::returned,
        check::{Op, as_matrix},
        error::require_dtype,
        setters::setters,
    },
    tune::Plan,
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Tensor},
};
use fused_ops_kernels::gemm::Gemm;
use tune::GemmProblem;

pub const GEMM: Op = Op("Fp8Linear");

/// The options of [`Fp8Linear::forward_with`](crate::nn::Fp8Linear::forward_with).
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::{nn::*, *};
/// # let device = Device::flex();
/// let layer = Fp8Linear::quantize(&burn::nn::LinearConfig::new(8, 4).init(&device))?;
/// let options = GemmOptions::default().with_dtype(DType::BF16);
/// assert_eq!(layer.forward_with(Tensor::<2>::ones([1, 8], &device), options).dtype(), DType::BF16);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct GemmOptions {
    /// Of the output: f32, f16 or bf16. By default, the one that the activations came from.
    pub dtype: Option<DType>,
    /// How the work is laid over the device.
    pub plan: Plan,
}

impl GemmOptions {
    setters!(with_dtype: dtype[some] = DType, with_plan: plan = Plan);
}

/// `input × layerᵀ + bias`. The two are on one device.
#[track_caller]
pub fn fp8_gemm<const D: usize>(
    input: &Fp8Activations<D>,
    layer: Fp8Layer<Dispatch>,
    options: GemmOptions,
) -> Tensor<D> {
    let ([tokens, width], [outputs, inputs]) = (as_matrix(&input.dims()), layer.dims);
    let (device, dtype) = (&input.device, options.dtype.unwrap_or(input.dtype()));
    GEMM.expect(width == inputs, format_args!("an input of width {inputs}"), width);
    GEMM.accept(require_dtype(dtype, device));
    if tokens * outputs == 0 {
        return Tensor::empty(output_shape(&input.dims().into(), outputs), (device, dtype));
    }
    GEMM.buffer(tokens * Gemm::pitch(outputs), dtype, device);
    let problem = GemmProblem { dims: layer.dims, dtype };
    let plan = GEMM.accept(options.plan.resolve(&problem, tokens, device));
    returned(Dispatch::fp8_gemm(input.operand(), layer, options.with_plan(plan)), device)
}
