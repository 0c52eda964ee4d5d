//! Softmax, with a temperature for each row.

#[cfg(feature = "autodiff")]
mod autodiff;
mod backend;
mod composed;
#[cfg(feature = "kernels")]
mod cube;
#[cfg(feature = "flex")]
mod fallback;
mod tune;

pub use backend::SoftmaxOps;

use crate::{
    ops::sampling::Temperature,
    support::{check::Op, setters::setters},
    tune::Plan,
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Tensor},
};
use tune::SoftmaxProblem;

pub(crate) const SOFTMAX: Op = Op("softmax");

/// The options of [`softmax_with`].
///
/// ```
/// # use burn_fused_ops::*;
/// assert!(SoftmaxOptions::default().with_f32_output(true).f32_output);
/// ```
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct SoftmaxOptions {
    /// Gives f32 probabilities, whatever the dtype of the logits.
    pub f32_output: bool,
    /// How the work is laid over the device.
    pub plan: Plan,
}

impl SoftmaxOptions {
    setters!(with_f32_output: f32_output = bool, with_plan: plan = Plan);

    pub(crate) fn output_dtype(&self, input: DType) -> DType {
        if self.f32_output { DType::F32 } else { input }
    }
}

/// `softmax(logits / temperature)` over the last dimension, in place if nothing shares `logits`.
///
/// A -inf logit gets exactly 0, and +inf logits share all the mass. Temperature 0 gives one-hot,
/// at the lowest id of the largest logit. A row with NaN, or with only -inf, becomes NaN.
///
/// # Panics
/// If the logits are not f32, f16 or bf16; or if the temperatures do not
/// match the rows, or are on another device.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::{Temperature, softmax};
///
/// let device = Device::flex();
/// let logits = Tensor::<2>::from_floats([[1.0, 1.0], [1.0, 2.0]], &device);
/// let probabilities = softmax(logits, &Temperature::new(&[0.7, 0.0], &device)?);
/// assert_eq!(probabilities.try_into_vec_as::<f32>()?, [0.5, 0.5, 0.0, 1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[track_caller]
pub fn softmax<const D: usize>(logits: Tensor<D>, temperature: &Temperature) -> Tensor<D> {
    softmax_with(logits, temperature, SoftmaxOptions::default())
}

/// [`softmax`] with options.
///
/// # Panics
/// As [`softmax`] does, and if the device cannot run the plan.
///
/// ```
/// use burn::tensor::{DType, Device, Tensor};
/// use burn_fused_ops::{SoftmaxOptions, Temperature, softmax_with};
///
/// let device = Device::flex();
/// let logits = Tensor::<1>::zeros([8], (&device, DType::BF16));
/// let options = SoftmaxOptions::default().with_f32_output(true);
/// assert_eq!(softmax_with(logits, &Temperature::new(&[1.0], &device)?, options).dtype(), DType::F32);
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[track_caller]
pub fn softmax_with<const D: usize>(
    logits: Tensor<D>,
    temperature: &Temperature,
    options: SoftmaxOptions,
) -> Tensor<D> {
    let (Temperature(temperature), device) = (temperature, logits.device());
    let [rows, width] = SOFTMAX.rows("logits", &logits);
    SOFTMAX.per_row("temperature", temperature.dims(), rows);
    SOFTMAX.same_device("the temperatures", temperature.device(), &device);
    if rows * width == 0 {
        return Tensor::empty(logits.shape(), (&device, options.output_dtype(logits.dtype())));
    }
    SOFTMAX.buffer(rows * width, options.output_dtype(logits.dtype()), &device);
    let problem = SoftmaxProblem { width, dtype: logits.dtype(), options };
    let options = options.with_plan(SOFTMAX.accept(options.plan.resolve(&problem, rows, &device)));
    let temperature = temperature.clone().into_dispatch();
    Tensor::from_dispatch(Dispatch::temperature_softmax(
        logits.into_dispatch(),
        temperature,
        options,
    ))
}
