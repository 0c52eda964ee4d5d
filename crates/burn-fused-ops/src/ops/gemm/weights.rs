use crate::{
    ops::quantize::{Matrix, Packed, checked_matrix, require_shape},
    support::{
        checkpoint::{Checkpoint, flawed},
        error::{Error, require},
    },
};
use burn::tensor::TensorData;
use fused_ops_kernels::{
    common::blocks::{BLOCK, Layout},
    gemm::Gemm,
};
use safetensors::Dtype;
use serde_json::{Value, json};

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
    matrix: Matrix,
    bias: Option<Vec<f32>>,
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

    /// Reads the `weight` of `module`, its scales and any `bias`. The scales are transformers'
    /// `weight_scale_inv` or compressed-tensors' `weight_scale`, in floats or in E8M0 bytes.
    ///
    /// # Errors
    /// If a tensor is missing or has the wrong dtype or shape, a scale is not finite, the module has a
    /// tensor that this format lacks, or the `config.json` beside the tensors is malformed or names
    /// another block size.
    pub fn load(checkpoint: &Checkpoint, module: &str) -> Result<Self, Error> {
        let [weight, bias] = ["weight", "bias"].map(|tensor| format!("{module}.{tensor}"));
        let info = checkpoint.info(&weight)?;
        let (Dtype::F8_E4M3, Ok(dims)) = (info.dtype, <[usize; 2]>::try_from(&*info.shape)) else {
            let (dtype, shape) = (info.dtype, &info.shape);
            return Err(flawed(
                &weight,
                format_args!("is {dtype} {shape:?}, not a matrix of F8_E4M3"),
            ));
        };
        require_block_size(&checkpoint.config()?["quantization_config"], &weight)?;
        let scale = scale_name(checkpoint, module)?;
        let (found, wanted) = (&checkpoint.info(&scale)?.shape, Matrix::scale_shape(dims, BLOCK));
        if *found != wanted {
            let cause = format_args!(
                "has the shape {found:?}, but a weight of {dims:?} needs {wanted:?} at the block size \
                 128×128, the only one supported"
            );
            return Err(flawed(&scale, cause));
        }
        require_shape(dims).map_err(|error| flawed(&weight, format_args!("has an {error}")))?;
        let weights =
            Self::from_codes(dims, checkpoint.bytes(&weight)?, read_scales(checkpoint, &scale)?)
                .map_err(|error| flawed(&scale, format_args!("has {error}")))?;
        if !checkpoint.contains(&bias) {
            return Ok(weights);
        }
        let values = checkpoint.floats(&bias)?.iter().collect();
        weights.with_bias(values).map_err(|error| flawed(&bias, format_args!("is an {error}")))
    }

    /// Reads the `[matrices, outputs, inputs]` tensor `name`, whose scales are `name_scale_inv`. It gives
    /// each matrix as that many `parts`, one after another.
    pub(crate) fn load_stacked(
        checkpoint: &Checkpoint,
        name: &str,
        parts: usize,
    ) -> Result<Vec<Self>, Error> {
        let (info, scale) = (checkpoint.info(name)?, format!("{name}_scale_inv"));
        let (Dtype::F8_E4M3, &[count, rows @ (1..), inputs @ (1..)]) = (info.dtype, &*info.shape)
        else {
            let (dtype, shape) = (info.dtype, &info.shape);
            return Err(flawed(
                name,
                format_args!("is {dtype} {shape:?}, not matrices of F8_E4M3"),
            ));
        };
        require_block_size(&checkpoint.config()?["quantization_config"], name)?;
        if parts > 1 && !rows.is_multiple_of(parts * BLOCK) {
            return Err(flawed(
                name,
                format_args!("has {rows} rows, so its {parts} parts would share blocks"),
            ));
        }
        let (found, [down, across]) =
            (checkpoint.shape(&scale)?, Matrix::scale_shape([rows, inputs], BLOCK));
        if found != [count, down, across] {
            let cause = format_args!("has the shape {found:?}, not {:?}", [count, down, across]);
            return Err(flawed(&scale, cause));
        }
        let (codes, scales) = (checkpoint.bytes(name)?, read_scales(checkpoint, &scale)?);
        let matrices =
            codes.chunks(rows / parts * inputs).zip(scales.chunks(down / parts * across));
        let part = |(codes, scales): (&[u8], &[f32])| {
            Self::from_codes([rows / parts, inputs], codes.to_vec(), scales.to_vec())
        };
        matrices
            .map(part)
            .collect::<Result<_, _>>()
            .map_err(|error| flawed(&scale, format_args!("has {error}")))
    }

    /// With outputs of zeros up to the end of its last block, and no bias.
    pub(crate) fn in_whole_blocks(self) -> Self {
        let ([outputs, inputs], mut matrix) = (self.dims(), self.matrix);
        matrix.shape[0] = outputs.next_multiple_of(BLOCK);
        matrix.codes.resize(matrix.shape[0] * inputs, 0);
        Self { matrix, bias: None }
    }

    /// Its values, with no bias, as `[outputs, inputs]` in f32.
    pub fn dequantize(&self) -> TensorData {
        let (Matrix { shape, codes, scales, .. }, [_, inputs]) = (&self.matrix, self.dims());
        let value = |(index, &code): (usize, &u8)| {
            let scale = index / inputs / BLOCK * inputs.div_ceil(BLOCK) + index % inputs / BLOCK;
            cubecl::e4m3::from_bits(code).to_f32() * scales[scale]
        };
        TensorData::new(codes.iter().enumerate().map(value).collect(), *shape)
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

/// Blocks of another size can happen to need as many scales.
fn require_block_size(quantization: &Value, weight: &str) -> Result<(), Error> {
    let groups = quantization["config_groups"].as_object().into_iter().flatten();
    let structures = groups.map(|(_, group)| &group["weights"]["block_structure"]);
    let mut sizes = structures.chain([&quantization["weight_block_size"]]);
    sizes.find(|size| !size.is_null() && **size != json!([BLOCK, BLOCK])).map_or(Ok(()), |size| {
        Err(flawed(weight, format_args!("has the block size {size} in config.json, not [128,128]")))
    })
}

/// Both spellings multiply the codes. Any other tensor of the module would change its result.
fn scale_name(checkpoint: &Checkpoint, module: &str) -> Result<String, Error> {
    let [usual, other] =
        ["weight_scale_inv", "weight_scale"].map(|name| format!("{module}.{name}"));
    let scale =
        if checkpoint.contains(&other) && !checkpoint.contains(&usual) { other } else { usual };
    let is_known =
        |name: &&str| *name == scale || matches!(&name[module.len()..], ".weight" | ".bias");
    match checkpoint.names_in(module).find(|name| !is_known(name)) {
        Some(name) => Err(flawed(name, format_args!("is not part of blockwise FP8"))),
        None => Ok(scale),
    }
}

fn read_scales(checkpoint: &Checkpoint, name: &str) -> Result<Vec<f32>, Error> {
    if !matches!(checkpoint.info(name)?.dtype, Dtype::F8_E8M0 | Dtype::U8) {
        return Ok(checkpoint.floats(name)?.iter().collect());
    }
    let power =
        |byte: u8| if byte == u8::MAX { f32::NAN } else { 2f64.powi(i32::from(byte) - 127) as f32 };
    Ok(checkpoint.bytes(name)?.into_iter().map(power).collect())
}

/// Projections that one launch multiplies by, as a device holds them. The scales and the bias are the
/// bits of f32.
pub struct PackedLayer {
    pub words: Vec<i32>,
    pub scales: Vec<i32>,
    /// Padded to the GEMM's pitch.
    pub bias: Option<Vec<i32>>,
    pub dims: [usize; 2],
}

impl PackedLayer {
    /// They have the same inputs, and each but the last ends where a stored scale does.
    pub fn new(joined: &[Fp8Weights]) -> Result<Self, Error> {
        let dims @ [outputs, _] =
            [joined.iter().map(|weights| weights.dims()[0]).sum(), joined[0].dims()[1]];
        require_shape(dims)?;
        let Packed { words, scales } =
            Packed::new(joined.iter().map(|weights| &weights.matrix), Layout::weights(dims));
        let bias = joined
            .iter()
            .any(|weights| weights.bias.is_some())
            .then(|| {
                let own = |weights: &Fp8Weights| {
                    weights.bias.clone().unwrap_or(vec![0.0; weights.dims()[0]])
                };
                padded_bias(joined.iter().flat_map(own).collect(), outputs)
            })
            .transpose()?;
        Ok(Self { words, scales: bytemuck::cast_vec(scales), bias, dims })
    }
}

/// As a device holds it.
pub fn padded_bias(mut bias: Vec<f32>, outputs: usize) -> Result<Vec<i32>, Error> {
    require(bias.len() == outputs, "bias", format_args!("{outputs} values"), bias.len())?;
    bias.resize(Gemm::pitch(outputs), 0.0);
    Ok(bytemuck::cast_vec(bias))
}
