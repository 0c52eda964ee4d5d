//! A projection by plain weights, on the FP8 GEMM's kernels.

#[cfg(feature = "autodiff")]
mod autodiff;
mod backend;
mod batched;
#[cfg(feature = "kernels")]
mod cube;
mod fallback;
#[cfg(feature = "flex")]
mod flex;
mod tune;

pub use backend::LinearOps;
pub use batched::batched_linear;
#[cfg(feature = "kernels")]
pub use cube::aligned;
pub use tune::format_of;

use crate::{
    ops::{activation::Activation, gemm::output_shape},
    support::{arguments::MaybeFloat, check::Op, setters::setters},
    tune::Plan,
};
use burn::{backend::Dispatch, tensor::Tensor};
use fused_ops_kernels::gemm::{Gemm, MAX_INPUTS, MAX_ROWS};
use tune::LinearProblem;

const LINEAR: Op = Op("linear");
const GATED: Op = Op("gated_linear");

/// The options of [`linear_with`].
///
/// ```
/// # use burn_fused_ops::{LinearOptions, Plan};
/// assert_eq!(LinearOptions::default().plan, Plan::default());
/// ```
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct LinearOptions {
    /// How the work is laid over the device.
    pub plan: Plan,
}

impl LinearOptions {
    setters!(with_plan: plan = Plan);
}

/// `input × weightᵀ + bias` over the last dimension. The weight is `[outputs, inputs]`, as checkpoints
/// store a projection or an embedding, and all three have one dtype.
///
/// A matrix is copied first unless its columns are adjacent and its rows are whole multiples of 16 bytes.
///
/// # Panics
/// If a tensor has the wrong shape, dtype or device, or there are over 2^24 tokens, 2^24 outputs or 2^20
/// inputs.
///
/// ```
/// use burn::tensor::{Device, Tensor};
///
/// let device = Device::flex();
/// let embedding = Tensor::<2>::from_floats([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]], &device);
/// let logits = burn_fused_ops::linear(Tensor::<2>::from_floats([[2.0, 3.0]], &device), embedding, None);
/// assert_eq!(logits.try_into_vec_as::<f32>()?, [2.0, 3.0, 5.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[track_caller]
pub fn linear<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    linear_with(input, weight, bias, LinearOptions::default())
}

/// [`linear`] with options.
///
/// # Panics
/// As that does, and if the device cannot run the plan.
#[track_caller]
pub fn linear_with<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    options: LinearOptions,
) -> Tensor<D> {
    let (device, dtype, dims @ [outputs, inputs]) = (input.device(), input.dtype(), weight.dims());
    let tokens = checked_tokens(LINEAR, &input, &weight);
    if let Some(bias) = &bias {
        LINEAR.expect(bias.dims() == [outputs], format_args!("a bias of {outputs}"), bias.dims());
        LINEAR.expect(bias.dtype() == dtype, format_args!("a bias in {dtype:?}"), bias.dtype());
        LINEAR.same_device("a bias", bias.device(), &device);
    }

    let shape = output_shape(&input.shape(), outputs);
    if tokens * outputs == 0 {
        return Tensor::empty(shape, (&device, dtype));
    }
    if inputs == 0 {
        let [input, weight] =
            [tokens, outputs].map(|rows| Tensor::zeros([rows, 1], (&device, dtype)));
        return linear_with::<2>(input, weight, bias, options).reshape(shape);
    }
    let plan = LINEAR.accept(options.plan.resolve(&LinearProblem { dims, dtype }, tokens, &device));
    let (input, weight, bias) =
        (input.into_dispatch(), weight.into_dispatch(), MaybeFloat::of(bias));
    Tensor::from_dispatch(Dispatch::fused_linear(input, weight, bias, options.with_plan(plan)))
}

/// A gated `activation` of [`linear`], in one launch and with one rounding. The weight has the gate's rows
/// and then the up projection's. It takes the plans of that `linear`.
///
/// # Panics
/// As [`linear_with`] does, and if `activation` has no gate or the weight's rows are odd in number.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::{Activation, gated_linear};
///
/// let device = Device::flex();
/// let gate_up = Tensor::<2>::from_floats([[50.0, 0.0], [0.0, 1.0]], &device);
/// let input = Tensor::<2>::from_floats([[2.0, 3.0]], &device);
/// let gated = gated_linear(input, gate_up, Activation::SiluAndMul, Default::default());
/// assert_eq!(gated.into_scalar::<f32>(), 300.0);
/// ```
#[track_caller]
pub fn gated_linear<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<2>,
    activation: Activation,
    options: LinearOptions,
) -> Tensor<D> {
    let (device, dtype, dims @ [rows, inputs]) = (input.device(), input.dtype(), weight.dims());
    let tokens = checked_tokens(GATED, &input, &weight);
    GATED.expect(activation.is_gated(), format_args!("a gated activation"), activation);
    GATED.expect(rows.is_multiple_of(2), format_args!("an even number of rows"), rows);
    if tokens * rows == 0 || inputs == 0 {
        return Tensor::zeros(output_shape(&input.shape(), rows / 2), (&device, dtype));
    }
    let plan = GATED.accept(options.plan.resolve(&LinearProblem { dims, dtype }, tokens, &device));
    let (input, weight) = (input.into_dispatch(), weight.into_dispatch());
    Tensor::from_dispatch(Dispatch::gated_linear(
        input,
        weight,
        activation,
        options.with_plan(plan),
    ))
}

#[track_caller]
fn checked_tokens<const D: usize>(op: Op, input: &Tensor<D>, weight: &Tensor<2>) -> usize {
    let ([tokens, width], [outputs, inputs]) = (op.rows("an input", input), weight.dims());
    let (device, dtype) = (input.device(), input.dtype());
    op.expect(width == inputs, format_args!("an input of width {inputs}"), width);
    op.expect(weight.dtype() == dtype, format_args!("a weight in {dtype:?}"), weight.dtype());
    op.same_device("a weight", weight.device(), &device);
    for (name, found, most) in [
        ("tokens", tokens, MAX_ROWS),
        ("outputs", outputs, MAX_ROWS),
        ("inputs", inputs, MAX_INPUTS),
    ] {
        op.expect(found <= most, format_args!("at most {most} {name}"), found);
    }
    op.buffer(tokens * Gemm::pitch(outputs), dtype, &device);
    tokens
}
