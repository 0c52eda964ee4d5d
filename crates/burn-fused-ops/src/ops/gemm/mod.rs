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
    ops::quantize::{Fp8Activations, require_shape, silu_and_mul_fp8},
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
    let (device, dtype) = (&input.device, options.dtype.unwrap_or(input.dtype()));
    let Some(plan) = checked_plan(input, &layer, dtype, options.plan) else {
        return Tensor::empty(output_shape(&input.dims().into(), layer.dims[0]), (device, dtype));
    };
    returned(Dispatch::fp8_gemm(input.operand(), layer, options.with_plan(plan)), device)
}

/// [`silu_and_mul_fp8`] of that.
#[track_caller]
pub fn gated_fp8_gemm<const D: usize>(
    input: &Fp8Activations<D>,
    layer: Fp8Layer<Dispatch>,
) -> Fp8Activations<D> {
    let ([tokens, _], [outputs, _]) = (as_matrix(&input.dims()), layer.dims);
    GEMM.expect(outputs.is_multiple_of(2), format_args!("an even number of outputs"), outputs);
    GEMM.accept(require_shape([tokens, outputs / 2]));
    match checked_plan(input, &layer, input.dtype(), Plan::default()) {
        Some(plan) => input.mapped(outputs / 2, |rows| Dispatch::gated_fp8_gemm(rows, layer, plan)),
        None => silu_and_mul_fp8(fp8_gemm(input, layer, GemmOptions::default())),
    }
}

/// An empty product has none.
#[track_caller]
fn checked_plan<const D: usize>(
    input: &Fp8Activations<D>,
    layer: &Fp8Layer<Dispatch>,
    dtype: DType,
    plan: Plan,
) -> Option<Plan> {
    let ([tokens, width], dims @ [outputs, inputs]) = (as_matrix(&input.dims()), layer.dims);
    GEMM.expect(width == inputs, format_args!("an input of width {inputs}"), width);
    GEMM.accept(require_dtype(dtype, &input.device));
    if tokens * outputs == 0 {
        return None;
    }
    GEMM.buffer(tokens * Gemm::pitch(outputs), dtype, &input.device);
    Some(GEMM.accept(plan.resolve(&GemmProblem { dims, dtype }, tokens, &input.device)))
}
