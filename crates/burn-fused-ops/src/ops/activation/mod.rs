//! Activations, most of them gated: SwiGLU and GeGLU.

#[cfg(feature = "autodiff")]
mod autodiff;
mod backend;
#[cfg(feature = "kernels")]
mod cube;
mod fallback;
mod tune;

pub use backend::FusedActivationOps;
#[cfg(feature = "kernels")]
pub use cube::function_of;
pub use tune::ActivationCalls;

use crate::support::{arguments::MaybeFloat, check::Op};
use burn::{
    backend::Dispatch,
    tensor::{Shape, Tensor},
};

/// An activation, for [`activate_into`].
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// let workload = Workload::new(DType::F32, 1, 1).with_activation(Activation::GeluQuick, 3072);
/// warm_up(&workload, &WarmUpOptions::default(), &device, |_| {})?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// [`silu_and_mul`].
    SiluAndMul,
    /// [`gelu_and_mul`].
    GeluAndMul,
    /// [`gelu_tanh_and_mul`].
    GeluTanhAndMul,
    /// [`gelu_quick`].
    GeluQuick,
}

impl Activation {
    pub(crate) fn op(self) -> Op {
        Op(match self {
            Self::SiluAndMul => "silu_and_mul",
            Self::GeluAndMul => "gelu_and_mul",
            Self::GeluTanhAndMul => "gelu_tanh_and_mul",
            Self::GeluQuick => "gelu_quick",
        })
    }

    pub(crate) fn is_gated(self) -> bool {
        self != Self::GeluQuick
    }

    pub(crate) fn output_shape(self, input: &Shape) -> Shape {
        let mut shape = input.clone();
        let last = shape.num_dims() - 1;
        shape[last] /= if self.is_gated() { 2 } else { 1 };
        shape
    }

    /// Checks `input`, and returns the shape of the result.
    #[track_caller]
    pub(crate) fn checked_shape<const D: usize>(self, input: &Tensor<D>) -> Shape {
        let [rows, width] = self.op().rows("an input", input);
        let is_whole = !self.is_gated() || width.is_multiple_of(2);
        self.op().expect(is_whole, format_args!("an even last dimension"), width);
        self.op().buffer(rows * width, input.dtype(), &input.device());
        self.output_shape(&input.shape())
    }
}

/// `silu(gate) × up`, where the last dimension of `input` is the gate and then the up projection.
///
/// # Panics
/// If `input` is not f32, f16 or bf16, or its last dimension is odd.
///
/// ```
/// use burn::tensor::{Device, Tensor};
///
/// let input = Tensor::<2>::from_floats([[0.0, 100.0, 5.0, 2.0]], &Device::flex());
/// assert_eq!(burn_fused_ops::silu_and_mul(input).try_into_vec_as::<f32>()?, [0.0, 200.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[track_caller]
pub fn silu_and_mul<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    activate(None, input, Activation::SiluAndMul)
}

/// As [`silu_and_mul`], with GELU by the error function.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// let gate_up = Tensor::<1>::from_floats([100.0, 2.0], &device);
/// assert_eq!(gelu_and_mul(gate_up).into_scalar::<f32>(), 200.0);
/// ```
#[track_caller]
pub fn gelu_and_mul<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    activate(None, input, Activation::GeluAndMul)
}

/// As [`silu_and_mul`], with GELU by its tanh approximation.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// let gate_up = Tensor::<1>::from_floats([100.0, 2.0], &device);
/// assert_eq!(gelu_tanh_and_mul(gate_up).into_scalar::<f32>(), 200.0);
/// ```
#[track_caller]
pub fn gelu_tanh_and_mul<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    activate(None, input, Activation::GeluTanhAndMul)
}

/// `input × sigmoid(1.702 × input)`, with no gate, in place if nothing shares `input`.
///
/// # Panics
/// If `input` is not f32, f16 or bf16.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// assert_eq!(gelu_quick(Tensor::<1>::from_floats([100.0], &device)).into_scalar::<f32>(), 100.0);
/// ```
#[track_caller]
pub fn gelu_quick<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    activate(None, input, Activation::GeluQuick)
}

/// An activation into the memory of `output`, which is returned. If something shares `output`, or
/// its columns are not adjacent, a new tensor is returned instead.
///
/// # Panics
/// As that activation does, and if `output` is not the shape, dtype and device of its result.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::{Activation, activate_into};
///
/// let device = Device::flex();
/// let buffer = Tensor::<2>::empty([3, 4], &device);
/// let buffer = activate_into(buffer, Tensor::ones([3, 8], &device), Activation::SiluAndMul);
/// assert_eq!(buffer.dims(), [3, 4]);
/// ```
#[track_caller]
pub fn activate_into<const D: usize>(
    output: Tensor<D>,
    input: Tensor<D>,
    activation: Activation,
) -> Tensor<D> {
    activate(Some(output), input, activation)
}

#[track_caller]
pub(crate) fn activate<const D: usize>(
    output: Option<Tensor<D>>,
    input: Tensor<D>,
    activation: Activation,
) -> Tensor<D> {
    let shape = activation.checked_shape(&input);
    if let Some(output) = &output {
        activation.op().like("an output", output, &input, shape.dims());
    }
    if shape.num_elements() == 0 {
        return Tensor::empty(shape, (&input.device(), input.dtype()));
    }
    Tensor::from_dispatch(Dispatch::activate(
        input.into_dispatch(),
        MaybeFloat::of(output),
        activation,
    ))
}
