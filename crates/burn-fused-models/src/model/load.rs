//! Making a model, with every check before the long work.

use super::{
    Block, Model, Projection,
    layout::{Joined, Layout, Norm},
    weights::{Random, Stored, Weights, weight_of},
};
use crate::{
    config::ModelConfig,
    error::{Error, ensure},
    files::ModelFiles,
    generation::GenerationConfig,
};
use burn::{
    module::Param,
    tensor::{DType, Device},
};
use burn_fused_ops::{
    check_device, device_memory,
    nn::{Fp8Linear, GemmaRmsNorm, RopeConfig},
};

/// How a [`Model`] is made.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct LoadOptions {
    /// By default the checkpoint's, or f32 if the device lacks that.
    pub dtype: Option<DType>,
    /// Quantises the blocks' projections, on the device. The head stays as it is, since its errors go
    /// straight into the logits. Weights that are FP8 already stay so anyway.
    pub fp8: bool,
    /// The most tokens of a sequence, unless the model's own limit is lower. 8,192 by default.
    pub context: usize,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { dtype: None, fp8: false, context: 8192 }
    }
}

impl LoadOptions {
    /// Sets [`dtype`](Self::dtype).
    #[must_use]
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Sets [`fp8`](Self::fp8).
    #[must_use]
    pub fn with_fp8(self, fp8: bool) -> Self {
        Self { fp8, ..self }
    }

    /// Sets [`context`](Self::context).
    #[must_use]
    pub fn with_context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    fn dtype_or(&self, stored: DType, device: &Device) -> Result<DType, Error> {
        check_device(device)?;
        let is_usable = |dtype| {
            matches!(dtype, DType::F32 | DType::F16 | DType::BF16) && device.supports_dtype(dtype)
        };
        let dtype = self.dtype.unwrap_or(if is_usable(stored) { stored } else { DType::F32 });
        ensure!(is_usable(dtype), Input, "this device cannot run a model in {}", dtype.name());
        Ok(dtype)
    }
}

/// How far a load has come, in bytes on the device.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct LoadProgress {
    /// So far.
    pub done: u64,
    /// In all.
    pub total: u64,
}

impl Model {
    /// With the default options.
    ///
    /// # Errors
    /// As [`load_with`](Self::load_with).
    pub fn load(files: &ModelFiles, device: &Device) -> Result<Self, Error> {
        Self::load_with(files, &LoadOptions::default(), device, |_| {})
    }

    /// Takes the tensors to `device` one at a time, so the host never holds the model.
    ///
    /// # Errors
    /// If a file is missing or malformed; the architecture or a setting is not supported; a tensor is
    /// missing, misshapen or of no use; or the model does not fit the device.
    pub fn load_with(
        files: &ModelFiles,
        options: &LoadOptions,
        device: &Device,
        progress: impl FnMut(LoadProgress),
    ) -> Result<Self, Error> {
        let config = ModelConfig::read(files)?;
        let generation = GenerationConfig::read(files, &config)?;
        let checkpoint = &files.checkpoint()?;
        let layout = Layout::new(&config, |module| checkpoint.contains(&weight_of(module)));
        let dtype =
            options.dtype_or(checkpoint.dtype(&weight_of(layout.embedding.names()[0]))?, device)?;
        let weights = Stored { checkpoint, dtype, device };
        weights.check(&layout, config.prefix)?;
        let model = Builder { weights, config, options, dtype, device }.build(&layout, progress)?;
        Ok(Self { generation, ..model })
    }

    /// With random weights, by default in f32.
    ///
    /// # Errors
    /// If the model does not fit the device.
    ///
    /// ```
    /// use burn::tensor::{Device, Tensor};
    /// use burn_fused_models::{LoadOptions, Model, ModelConfig};
    ///
    /// let json = serde_json::json!({"model_type": "llama", "vocab_size": 10, "hidden_size": 8,
    ///     "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2});
    /// let device = Device::flex();
    /// let model = Model::init(ModelConfig::parse(&json)?, &LoadOptions::default(), &device)?;
    /// assert_eq!(model.forward(Tensor::from_ints([[1, 2, 3]], &device)).dims(), [1, 3, 10]);
    /// # Ok::<(), burn_fused_models::Error>(())
    /// ```
    pub fn init(
        config: ModelConfig,
        options: &LoadOptions,
        device: &Device,
    ) -> Result<Self, Error> {
        let (layout, dtype) =
            (Layout::new(&config, |_| false), options.dtype_or(DType::F32, device)?);
        let weights = Random { dtype, device, gemma_norms: config.gemma_norms };
        Builder { weights, config, options, dtype, device }.build(&layout, |_| {})
    }
}

struct Builder<'a, W> {
    weights: W,
    config: ModelConfig,
    options: &'a LoadOptions,
    dtype: DType,
    device: &'a Device,
}

impl<W: Weights> Builder<'_, W> {
    fn build(
        &self,
        layout: &Layout,
        mut progress: impl FnMut(LoadProgress),
    ) -> Result<Model, Error> {
        let (fp8, context) = (self.options.fp8, self.options.context.min(self.config.context));
        ensure!(context > 0, Input, "a model needs a context of at least one token");
        let sizes = layout.tables().map(|table| self.bytes(table, false));
        let total = sizes.chain(layout.projections().map(|joined| self.bytes(joined, fp8))).sum();
        if let Some(available) = device_memory(self.device).filter(|&available| available < total) {
            return Err(Error::TooLarge { needed: total, available });
        }
        let rope = |mut rope: RopeConfig| {
            rope.max_positions = context;
            rope.init(self.device)
        };
        let (rope, sliding_rope) =
            (rope(self.config.rope)?, self.config.sliding_rope.map(rope).transpose()?);

        progress(LoadProgress { done: 0, total });
        let embedding = Param::from_tensor(self.weights.embedding(&layout.embedding)?);
        let mut done = self.bytes(&layout.embedding, false);
        let mut projection = |joined: &Joined, quantizes: bool| {
            let projection = self.projection(joined, quantizes);
            done += self.bytes(joined, quantizes);
            progress(LoadProgress { done, total });
            projection
        };
        let mut blocks = Vec::new();
        for block in &layout.blocks {
            blocks.push(Block {
                attention_norm: self.norm(&block.attention_norm)?,
                qkv: projection(&block.qkv, fp8)?,
                head_norms: self.norms(&block.head_norms)?,
                output: projection(&block.output, fp8)?,
                mlp_norm: self.norm(&block.mlp_norm)?,
                gate_up: projection(&block.gate_up, fp8)?,
                down: projection(&block.down, fp8)?,
                post_norms: self.norms(&block.post_norms)?,
            });
        }
        Ok(Model {
            config: ModelConfig { context, ..self.config.clone() },
            generation: GenerationConfig::of(&self.config),
            embedding,
            blocks,
            norm: self.norm(&layout.norm)?,
            head: layout.head.as_ref().map(|head| projection(head, false)).transpose()?,
            rope,
            sliding_rope,
        })
    }

    fn bytes(&self, joined: &Joined, quantizes: bool) -> u64 {
        joined.weights()
            * if quantizes || self.weights.is_fp8(joined) { 1 } else { self.dtype.size() as u64 }
    }

    fn projection(&self, joined: &Joined, quantizes: bool) -> Result<Projection, Error> {
        Ok(match self.weights.projection(joined)? {
            Projection::Float(layer) if quantizes => {
                let (weight, bias) =
                    (layer.weight.val().transpose(), layer.bias.as_ref().map(Param::val));
                Projection::Fp8(Fp8Linear::from_weight(weight, bias)?)
            }
            other => other,
        })
    }

    fn norm(&self, norm: &Norm) -> Result<GemmaRmsNorm, Error> {
        let gamma = Param::from_tensor(self.weights.norm(norm)?);
        Ok(GemmaRmsNorm {
            gamma,
            epsilon: self.config.epsilon.into(),
            gemma: self.config.gemma_norms,
        })
    }

    fn norms(&self, norms: &Option<[Norm; 2]>) -> Result<Option<[GemmaRmsNorm; 2]>, Error> {
        norms
            .as_ref()
            .map(|[first, second]| Ok([self.norm(first)?, self.norm(second)?]))
            .transpose()
    }
}
