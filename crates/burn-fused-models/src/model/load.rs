//! Making a model, with every check before the long work.

use super::{
    Model,
    builder::Builder,
    layout::Layout,
    weights::{Random, Stored, weight_of},
};
use crate::{
    config::ModelConfig,
    error::{Error, ensure},
    files::ModelFiles,
    generation::GenerationConfig,
};
use burn::tensor::{DType, Device};
use burn_fused_ops::{check_device, supports_dtype};

/// How a [`Model`] is made.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct LoadOptions {
    /// By default the checkpoint's, or f32 if the device lacks that.
    pub dtype: Option<DType>,
    /// Quantises the blocks' projections and experts, on the device. The head stays as it is, since its errors go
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
            matches!(dtype, DType::F32 | DType::F16 | DType::BF16) && supports_dtype(device, dtype)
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
        weights.check(&layout, &config)?;
        let model = Builder::build(weights, config, &layout, options, (dtype, device), progress)?;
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
        Builder::build(weights, config, &layout, options, (dtype, device), |_| {})
    }
}
