use crate::{
    ops::{
        gemm::{
            Fp8Layer, Fp8Weights, GEMM, GemmOptions, PackedLayer, fp8_gemm, gated_fp8_gemm,
            padded_bias,
        },
        quantize::{Fp8Activations, QuantizeOps, require_shape, silu_and_mul_fp8},
    },
    support::{
        arguments::MaybeInt,
        checkpoint::{Checkpoint, flawed},
        error::{Error, require, require_buffer, require_dtype},
        fault::written,
        from_host::flat,
    },
};
use burn::{
    backend::Dispatch,
    module::{Module, Param, ParamId},
    nn::Linear,
    tensor::{DType, Device, Int, Tensor},
};
use fused_ops_kernels::common::blocks::{Layout, SCALE_ROWS};

/// `input × weightᵀ + bias` on FP8 weights of one byte each, with the bias added in the GEMM's launch.
///
/// It is for inference, and has no gradient. Its record holds its codes, scales and bias exactly, and
/// loads into a layer that was joined from projections of the same sizes.
///
/// ```
/// use burn::{nn::LinearConfig, tensor::{Device, Tensor}};
/// use burn_fused_ops::nn::Fp8Linear;
///
/// let device = Device::flex();
/// let layer = Fp8Linear::quantize(&LinearConfig::new(576, 192).init(&device))?;
/// assert_eq!(layer.forward(Tensor::<3>::ones([2, 5, 576], &device)).dims(), [2, 5, 192]);
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Fp8Linear {
    /// One, unless projections were joined that do not end where a stored scale does.
    parts: Vec<Part>,
    inputs: usize,
}

/// What one launch multiplies by. Its parameters are stored in users' records, as `docs/fp8.md`
/// describes. All are integers, so that nothing which casts, quantises or trains floats changes them.
#[derive(Module, Debug)]
struct Part {
    words: Param<Tensor<1, Int>>,
    /// The bits of f32, as is the bias.
    scales: Param<Tensor<1, Int>>,
    bias: Option<Param<Tensor<1, Int>>>,
    /// Empty, of `[0, outputs, inputs]`. Burn checks only the shapes in a record, and the others are flat.
    shape: Param<Tensor<3, Int>>,
    outputs: usize,
}

impl Fp8Linear {
    /// A layer whose outputs are those of each of `projections` in turn, such as a block's queries,
    /// keys and values. They take one launch if each but the last has a multiple of 32 outputs.
    ///
    /// # Errors
    /// If there are none, their inputs differ, or memory is short.
    pub fn new(projections: &[Fp8Weights], device: &Device) -> Result<Self, Error> {
        require(!projections.is_empty(), "projections", "at least one", 0)?;
        let [_, inputs] = projections[0].dims();
        for [_, found] in projections.iter().map(Fp8Weights::dims) {
            require(
                found == inputs,
                "projections",
                format_args!("{inputs} inputs in each"),
                found,
            )?;
        }
        let launches =
            projections.chunk_by(|before, _| before.dims()[0].is_multiple_of(SCALE_ROWS));
        let parts = launches.map(|joined| Part::new(joined, device));
        Ok(Self { parts: parts.collect::<Result<_, _>>()?, inputs })
    }

    /// Loads each of `modules` by [`Fp8Weights::load`], and joins them as [`new`](Self::new) does.
    ///
    /// # Errors
    /// As those two.
    ///
    /// ```
    /// # use burn_fused_ops::{Checkpoint, nn::Fp8Linear};
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/fp8");
    /// let checkpoint = Checkpoint::open(folder)?;
    /// let qkv = Fp8Linear::load(&checkpoint, &["q", "k", "v"], &burn::tensor::Device::flex())?;
    /// assert_eq!(qkv.dims(), [160 + 40 + 40, 200]);
    /// # Ok::<(), burn_fused_ops::Error>(())
    /// ```
    pub fn load(
        checkpoint: &Checkpoint,
        modules: &[impl AsRef<str>],
        device: &Device,
    ) -> Result<Self, Error> {
        let mut projections: Vec<Fp8Weights> = Vec::new();
        for module in modules.iter().map(AsRef::as_ref) {
            let weights = Fp8Weights::load(checkpoint, module)?;
            let ([_, found], [_, wanted]) =
                (weights.dims(), projections.first().unwrap_or(&weights).dims());
            if found != wanted {
                let cause =
                    format_args!("has {found} inputs, and cannot join a weight with {wanted}");
                return Err(flawed(&format!("{module}.weight"), cause));
            }
            projections.push(weights);
        }
        Self::new(&projections, device)
    }

    /// Quantises a Burn layer, as [`from_weight`](Self::from_weight) does.
    ///
    /// # Errors
    /// As that does.
    pub fn quantize(linear: &Linear) -> Result<Self, Error> {
        Self::from_weight(linear.weight.val().transpose(), linear.bias.as_ref().map(Param::val))
    }

    /// Quantises `[outputs, inputs]` on its own device, by the rule of [`Fp8Weights::quantize`].
    ///
    /// # Errors
    /// If it is past that function's limits, the bias has another length, or the device failed.
    ///
    /// ```
    /// # use burn::tensor::{Device, Tensor};
    /// let weight = Tensor::<2>::ones([192, 576], &Device::flex());
    /// assert_eq!(burn_fused_ops::nn::Fp8Linear::from_weight(weight, None)?.dims(), [192, 576]);
    /// # Ok::<(), burn_fused_ops::Error>(())
    /// ```
    pub fn from_weight(weight: Tensor<2>, bias: Option<Tensor<1>>) -> Result<Self, Error> {
        let (weight, dims @ [outputs, inputs]) = (weight.clone().without_autodiff(), weight.dims());
        let device = weight.device();
        require_shape(dims)?;
        require_dtype(weight.dtype(), &device)?;
        require_buffer(Layout::weights(dims).codes(), DType::U8, &device)?;
        let bias =
            bias.map(|bias| written(bias)?.try_into_vec_as().map_err(Error::read)).transpose()?;
        if outputs * inputs == 0 {
            let empty = Fp8Weights::from_codes(dims, Vec::new(), Vec::new())?;
            return Self::new(&[bias.into_iter().try_fold(empty, Fp8Weights::with_bias)?], &device);
        }
        let bias = bias.map(|bias| padded_bias(bias, outputs)).transpose()?;
        let (words, scales) = Dispatch::quantize_weights(weight.into_dispatch());
        let [words, scales] = [words, scales].map(Tensor::from_dispatch);
        Ok(Self { parts: vec![Part::holding([words, scales], bias, dims)?], inputs })
    }

    /// The outputs and the inputs.
    pub fn dims(&self) -> [usize; 2] {
        [self.parts.iter().map(|part| part.outputs).sum(), self.inputs]
    }

    /// Takes [`Fp8Activations`], or a tensor, which [`quantize_fp8`](crate::quantize_fp8) then takes a launch for.
    ///
    /// # Panics
    /// If the input has the wrong width or device, or cannot be quantised.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: impl Into<Fp8Activations<D>>) -> Tensor<D> {
        self.forward_with(input, GemmOptions::default())
    }

    /// [`forward`](Self::forward) with options.
    ///
    /// # Panics
    /// As that does, and if the device lacks the dtype or cannot run the plan.
    #[track_caller]
    pub fn forward_with<const D: usize>(
        &self,
        input: impl Into<Fp8Activations<D>>,
        options: GemmOptions,
    ) -> Tensor<D> {
        let (input, mut outputs) = (input.into(), Vec::new());
        for part in &self.parts {
            GEMM.same_device("an input", input.device.clone(), &part.words.lazy_device());
            outputs.push(fp8_gemm(&input, part.layer(self.inputs), options));
        }
        if outputs.len() == 1 { outputs.remove(0) } else { Tensor::cat(outputs, D - 1) }
    }

    /// [`silu_and_mul_fp8`] of [`forward`](Self::forward), bit for bit. On Hopper a wide layer with no bias does
    /// both in one launch.
    ///
    /// # Panics
    /// As those do.
    #[track_caller]
    pub fn forward_silu_and_mul<const D: usize>(
        &self,
        input: impl Into<Fp8Activations<D>>,
    ) -> Fp8Activations<D> {
        let input = input.into();
        if self.parts.len() > 1 {
            return silu_and_mul_fp8(self.forward(input));
        }
        GEMM.same_device("an input", input.device.clone(), &self.device());
        gated_fp8_gemm(&input, self.first_part())
    }

    /// The first launch's, which is the whole layer if its projections have whole blocks of outputs.
    #[track_caller]
    pub(super) fn first_part(&self) -> Fp8Layer<Dispatch> {
        self.parts[0].layer(self.inputs)
    }

    pub(super) fn device(&self) -> Device {
        self.parts[0].words.lazy_device()
    }
}

impl Part {
    fn new(joined: &[Fp8Weights], device: &Device) -> Result<Self, Error> {
        let PackedLayer { words, scales, bias, dims } = PackedLayer::new(joined)?;
        require_buffer(words.len() * size_of::<i32>(), DType::U8, device)?;
        let device = &device.clone().without_autodiff();
        Self::holding([words, scales].map(|words| upload(words, device)), bias, dims)
    }

    fn holding(
        [words, scales]: [Tensor<1, Int>; 2],
        bias: Option<Vec<i32>>,
        [outputs, inputs]: [usize; 2],
    ) -> Result<Self, Error> {
        let device = &words.device();
        Ok(Self {
            words: param(written(words)?),
            scales: param(written(scales)?),
            bias: bias.map(|bias| written(upload(bias, device)).map(param)).transpose()?,
            shape: param(Tensor::empty([0, outputs, inputs], (device, DType::I32))),
            outputs,
        })
    }

    #[track_caller]
    fn layer(&self, inputs: usize) -> Fp8Layer<Dispatch> {
        let bits = |stored: &Param<Tensor<1, Int>>| {
            let stored = stored.val().without_autodiff();
            GEMM.expect(
                stored.dtype() == DType::I32,
                format_args!("a record in i32"),
                stored.dtype(),
            );
            stored.into_dispatch()
        };
        let (bias, dims) = (MaybeInt::new(self.bias.as_ref().map(bits)), [self.outputs, inputs]);
        Fp8Layer { words: bits(&self.words), scales: bits(&self.scales), bias, dims }
    }
}

fn param<const D: usize>(tensor: Tensor<D, Int>) -> Param<Tensor<D, Int>> {
    Param::initialized(ParamId::new(), tensor)
}

fn upload(words: Vec<i32>, device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(flat(words), (device, DType::I32))
}
