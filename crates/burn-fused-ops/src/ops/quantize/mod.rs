//! Activations into FP8, as they are or straight from a gate or a norm.

#[cfg(feature = "autodiff")]
mod autodiff;
mod backend;
#[cfg(feature = "kernels")]
mod cube;
#[cfg(feature = "flex")]
mod fallback;
mod matrix;
mod tune;

#[cfg(feature = "fusion")]
pub use backend::rows_metadata;
pub use backend::{Fp8Rows, QuantizeOps};
pub use matrix::{Matrix, Packed, checked_matrix, require_shape};
pub use tune::quantizer_step;

use crate::{
    ops::{
        activation::Activation,
        rms_norm::{NORM, NormOptions, check_norm},
    },
    support::{
        arguments::{bare, returned},
        check::{Op, as_matrix},
        error::Error,
        fault::written,
        from_host::{floats, ints},
    },
    tune::Plan,
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Int, Tensor},
};
use fused_ops_kernels::common::blocks::Layout;

const QUANTIZE: Op = Op("quantize_fp8");

/// Activations in FP8 e4m3fn, for an [`Fp8Linear`](crate::nn::Fp8Linear). Each 128 columns of a row
/// have a scale: their largest finite magnitude over 448, and at least 1e-18.
///
/// ```
/// use burn::tensor::{Device, Tensor};
///
/// let input = Tensor::<2>::from_floats([[1.0, -7.0]], &Device::flex());
/// let (codes, scales) = burn_fused_ops::quantize_fp8(input).to_codes()?;
/// assert_eq!((codes, scales), (vec![0x68, 0xFE], vec![1.0 / 64.0]));
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Fp8Activations<const D: usize> {
    words: Tensor<1, Int>,
    scales: Tensor<1>,
    dims: [usize; D],
    dtype: DType,
    /// As it was given, with or without autodiff.
    pub(crate) device: Device,
}

impl<const D: usize> Fp8Activations<D> {
    /// From codes in row-major order, and the scales of each row in turn. They count as f32.
    ///
    /// # Errors
    /// If a length does not match `dims`, a size is past the limit, or a scale is not finite.
    pub fn from_codes(
        dims: [usize; D],
        codes: Vec<u8>,
        scales: Vec<f32>,
        device: &Device,
    ) -> Result<Self, Error> {
        let matrix = checked_matrix(as_matrix(&dims), codes, scales, 1)?;
        let packed = Packed::new([&matrix], Layout::activations(matrix.shape));
        let (words, scales) = upload(packed, device);
        let (words, scales) = (written(words)?, written(scales)?);
        Ok(Self { words, scales, dims, dtype: DType::F32, device: device.clone() })
    }

    /// Reads back what [`from_codes`](Self::from_codes) takes.
    ///
    /// # Errors
    /// If the device failed.
    pub fn to_codes(&self) -> Result<(Vec<u8>, Vec<f32>), Error> {
        let packed = Packed {
            words: written(self.words.clone())?.try_into_vec_as().map_err(Error::read)?,
            scales: written(self.scales.clone())?.try_into_vec_as().map_err(Error::read)?,
        };
        let matrix = packed.unpack(as_matrix(&self.dims));
        Ok((matrix.codes, matrix.scales))
    }

    /// The dimensions of the values.
    pub fn dims(&self) -> [usize; D] {
        self.dims
    }

    /// The dtype that they came from, which a layer's output has by default.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// What `op` makes of these, with `width` columns. There is at least one row, and one column.
    pub(crate) fn mapped(
        &self,
        width: usize,
        op: impl FnOnce(Fp8Rows<Dispatch>) -> Fp8Rows<Dispatch>,
    ) -> Self {
        let (mut dims, Fp8Rows { words, scales, .. }) = (self.dims, op(self.operand()));
        dims[D - 1] = width;
        let (words, scales) = (Tensor::from_dispatch(words), Tensor::from_dispatch(scales));
        Self { words, scales, dims, dtype: self.dtype, device: self.device.clone() }
    }

    pub(crate) fn operand(&self) -> Fp8Rows<Dispatch> {
        let (words, scales) =
            (self.words.clone().into_dispatch(), self.scales.clone().into_dispatch());
        Fp8Rows { words, scales, shape: self.dims.into(), dtype: self.dtype }
    }
}

/// Quantises the last dimension in groups of 128. The cast rounds once to nearest-even, saturates
/// infinities, and keeps NaN.
///
/// # Panics
/// If `input` is not f32, f16 or bf16, has more than 2^24 rows or 2^20 columns, or is tracked by
/// autodiff.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// let (codes, scales) = quantize_fp8(Tensor::<2>::ones([3, 576], &device)).to_codes()?;
/// assert_eq!((codes.len(), scales.len()), (3 * 576, 3 * 5));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[track_caller]
pub fn quantize_fp8<const D: usize>(input: Tensor<D>) -> Fp8Activations<D> {
    let result = Pending::new(QUANTIZE, &input, input.dims());
    result.made_by(|| Dispatch::quantize_rows(bare(input), false))
}

/// [`silu_and_mul`](crate::silu_and_mul), quantised from f32 in the same launch.
///
/// # Panics
/// As that and [`quantize_fp8`] do.
///
/// ```
/// # use burn::tensor::{Device, Tensor};
/// let gate_up = Tensor::<2>::ones([3, 512], &Device::flex());
/// assert_eq!(burn_fused_ops::silu_and_mul_fp8(gate_up).dims(), [3, 256]);
/// ```
#[track_caller]
pub fn silu_and_mul_fp8<const D: usize>(input: Tensor<D>) -> Fp8Activations<D> {
    let dims = Activation::SiluAndMul.checked_shape(&input).dims();
    let result = Pending::new(Activation::SiluAndMul.op(), &input, dims);
    result.made_by(|| Dispatch::quantize_rows(bare(input), true))
}

/// [`rms_norm`](crate::rms_norm), quantised from f32 in the same launch.
///
/// # Panics
/// As that and [`quantize_fp8`] do.
///
/// ```
/// # use burn::tensor::{Device, Tensor};
/// # let device = Device::flex();
/// let (input, weight) = (Tensor::<2>::ones([3, 576], &device), Tensor::ones([576], &device));
/// assert_eq!(burn_fused_ops::rms_norm_fp8(input, weight, 1e-6).dims(), [3, 576]);
/// ```
#[track_caller]
pub fn rms_norm_fp8<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<1>,
    options: impl Into<NormOptions>,
) -> Fp8Activations<D> {
    let (result, options) = Pending::of_norm(&input, &weight, options.into());
    result.made_by(|| Dispatch::quantize_norm(bare(input), bare(weight), options))
}

/// [`add_rms_norm`](crate::add_rms_norm), with the norm quantised from f32 in the same launch. Also
/// returns the new residual, in place if nothing shares the old.
///
/// # Panics
/// As that and [`quantize_fp8`] do.
///
/// ```
/// # use burn::tensor::{Device, Tensor};
/// # let device = Device::flex();
/// let [input, residual] = [1.0, 2.0].map(|value| Tensor::<2>::full([1, 2], value, &device));
/// let (_, residual) = burn_fused_ops::add_rms_norm_fp8(input, residual, Tensor::ones([2], &device), 0.0);
/// assert_eq!(residual.try_into_vec_as::<f32>()?, [3.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[track_caller]
pub fn add_rms_norm_fp8<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    weight: Tensor<1>,
    options: impl Into<NormOptions>,
) -> (Fp8Activations<D>, Tensor<D>) {
    NORM.like("a residual", &residual, &input, input.dims());
    NORM.refuse_tracked("residual", &residual);
    let (result, options) = Pending::of_norm(&input, &weight, options.into());
    if result.is_empty() {
        return (result.empty(), residual);
    }
    let (quantized, residual) =
        Dispatch::quantize_add_norm(bare(input), bare(residual), bare(weight), options);
    let residual = returned(residual, &result.device);
    (result.holding(quantized), residual)
}

/// Activations that have been checked, and not yet made.
pub struct Pending<const D: usize> {
    dims: [usize; D],
    dtype: DType,
    device: Device,
    layout: Layout,
}

impl<const D: usize> Pending<D> {
    #[track_caller]
    pub fn new(op: Op, input: &Tensor<D>, dims: [usize; D]) -> Self {
        let ([rows, width], device) = (op.rows("an input", input), input.device());
        op.refuse_tracked("input", input);
        op.accept(require_shape(as_matrix(&dims)));
        let layout = Layout::activations(as_matrix(&dims));
        op.buffer(rows * width, input.dtype(), &device);
        op.buffer(layout.codes(), DType::U8, &device);
        Self { dims, dtype: input.dtype(), device, layout }
    }

    /// Also returns the options to launch with. The plain norm's tuned plan does not suit this kernel,
    /// so only a caller's own is resolved.
    #[track_caller]
    fn of_norm(input: &Tensor<D>, weight: &Tensor<1>, options: NormOptions) -> (Self, NormOptions) {
        check_norm(None, input, weight, options);
        NORM.refuse_tracked("weight", weight);
        let has_plan = options.plan != Plan::default();
        (
            Self::new(NORM, input, input.dims()),
            if has_plan { options.resolved(input, weight) } else { options },
        )
    }

    fn is_empty(&self) -> bool {
        self.dims.contains(&0)
    }

    pub fn made_by(self, op: impl FnOnce() -> Fp8Rows<Dispatch>) -> Fp8Activations<D> {
        if self.is_empty() {
            return self.empty();
        }
        self.holding(op())
    }

    fn empty(self) -> Fp8Activations<D> {
        let (words, scales) = upload(Packed::new([], self.layout), &self.device);
        Fp8Activations { words, scales, dims: self.dims, dtype: self.dtype, device: self.device }
    }

    fn holding(self, Fp8Rows { words, scales, .. }: Fp8Rows<Dispatch>) -> Fp8Activations<D> {
        let Self { dims, dtype, device, .. } = self;
        let (words, scales) = (Tensor::from_dispatch(words), Tensor::from_dispatch(scales));
        Fp8Activations { words, scales, dims, dtype, device }
    }
}

fn upload(Packed { words, scales }: Packed, device: &Device) -> (Tensor<1, Int>, Tensor<1>) {
    let (lengths, device) = ([words.len(), scales.len()], &device.clone().without_autodiff());
    (ints(words, [lengths[0]], device), floats(scales, [lengths[1]], device))
}

impl<const D: usize> From<Tensor<D>> for Fp8Activations<D> {
    #[track_caller]
    fn from(input: Tensor<D>) -> Self {
        quantize_fp8(input)
    }
}
