use super::{checked_matrix, require_shape};
use crate::{Checkpoint, Error, checkpoint::flawed, error::require, host::fp8::Matrix};
use burn::tensor::TensorData;
use fused_ops_kernels::blocks::BLOCK;
use safetensors::Dtype;

/// One projection on the host: `[outputs, inputs]` in FP8 e4m3fn with a scale for each 128×128 block,
/// and perhaps a bias. [`Fp8Linear::new`](crate::nn::Fp8Linear::new) takes it to a device.
///
/// ```
/// use burn::tensor::TensorData;
/// use burn_fused_ops::Fp8Weights;
///
/// let weights = Fp8Weights::quantize(&TensorData::from([[1.0f32, 2.0, 3.0]]))?.with_bias(vec![0.5])?;
/// assert_eq!(weights.dims(), [1, 3]);
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Fp8Weights {
    pub(super) matrix: Matrix,
    pub(super) bias: Option<Vec<f32>>,
}

impl Fp8Weights {
    /// From codes and the scales that multiply them, both in row-major order. The last block in
    /// either direction may be short.
    ///
    /// # Errors
    /// If a length does not match `dims`, there are more than 2^24 outputs or 2^20 inputs, or a scale
    /// is not finite.
    pub fn from_codes(dims: [usize; 2], codes: Vec<u8>, scales: Vec<f32>) -> Result<Self, Error> {
        Ok(Self { matrix: checked_matrix(dims, codes, scales, BLOCK)?, bias: None })
    }

    /// Quantises `[outputs, inputs]`. A block's scale is its largest finite magnitude over 448.
    ///
    /// # Errors
    /// If `weight` is not a matrix of floats, or is past the limits of
    /// [`from_codes`](Self::from_codes).
    pub fn quantize(weight: &TensorData) -> Result<Self, Error> {
        let (shape, dtype) = (weight.shape(), weight.dtype());
        let is_matrix = shape.num_dims() == 2 && dtype.is_float();
        require(is_matrix, "weight", "a matrix of floats", format_args!("{shape} of {dtype:?}"))?;
        require_shape(shape.dims())?;
        let values: Vec<f32> = weight.iter().collect();
        Ok(Self { matrix: Matrix::quantize(&values, shape.dims(), BLOCK), bias: None })
    }

    /// Reads `weight`, `weight_scale_inv` and any `bias` of `module`, as transformers' fine-grained
    /// FP8 writes them.
    ///
    /// # Errors
    /// If a tensor is missing or has the wrong dtype or shape, a scale is not finite, or the
    /// `config.json` beside the tensors is malformed or names another block size.
    pub fn load(checkpoint: &Checkpoint, module: &str) -> Result<Self, Error> {
        let [weight, scale, bias] =
            ["weight", "weight_scale_inv", "bias"].map(|tensor| format!("{module}.{tensor}"));
        let info = checkpoint.info(&weight)?;
        let (Dtype::F8_E4M3, Ok(dims)) = (info.dtype, <[usize; 2]>::try_from(&*info.shape)) else {
            let (dtype, shape) = (info.dtype, &info.shape);
            return Err(flawed(
                &weight,
                format_args!("is {dtype} {shape:?}, not a matrix of F8_E4M3"),
            ));
        };
        // Blocks of another size can happen to need as many scales.
        let block = &checkpoint.config()?["quantization_config"]["weight_block_size"];
        if !block.is_null() && *block != serde_json::json!([BLOCK, BLOCK]) {
            let cause = format_args!("has the block size {block} in config.json, not [128,128]");
            return Err(flawed(&weight, cause));
        }

        let scales = checkpoint.floats(&scale)?;
        let (found, wanted) = (scales.shape().to_vec(), Matrix::scale_shape(dims, BLOCK));
        if found != wanted {
            let cause = format_args!(
                "has the shape {found:?}, but a weight of {dims:?} needs {wanted:?} at the block size \
                 128×128, the only one supported"
            );
            return Err(flawed(&scale, cause));
        }
        require_shape(dims).map_err(|error| flawed(&weight, format_args!("has an {error}")))?;
        let weights = Self::from_codes(dims, checkpoint.bytes(&weight)?, scales.iter().collect())
            .map_err(|error| flawed(&scale, format_args!("has {error}")))?;
        if !checkpoint.contains(&bias) {
            return Ok(weights);
        }
        let values = checkpoint.floats(&bias)?.iter().collect();
        weights.with_bias(values).map_err(|error| flawed(&bias, format_args!("is an {error}")))
    }

    /// Adds a bias.
    ///
    /// # Errors
    /// If it has not one value for each output.
    pub fn with_bias(self, bias: Vec<f32>) -> Result<Self, Error> {
        let [outputs, _] = self.dims();
        require(bias.len() == outputs, "bias", format_args!("{outputs} values"), bias.len())?;
        Ok(Self { bias: Some(bias), ..self })
    }

    /// The outputs and the inputs.
    pub fn dims(&self) -> [usize; 2] {
        self.matrix.shape
    }
}
