//! Burn modules.

pub use crate::{
    fp8::Fp8Linear,
    rope::{Rope, RopeConfig},
};

use crate::{
    Fp8Activations, NormOptions, Normed, add_rms_norm, add_rms_norm_fp8, rms_norm, rms_norm_fp8,
};
use burn::{
    module::{Module, Param},
    tensor::{Device, Tensor},
};

/// A fused [`burn::nn::RmsNorm`]. It has that module's fields, so it loads the same records.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::nn::RmsNormConfig;
///
/// let device = Device::flex();
/// let norm = RmsNormConfig::new(64).with_epsilon(1e-6).init(&device);
/// assert_eq!(norm.forward(Tensor::<3>::ones([2, 5, 64], &device)).dims(), [2, 5, 64]);
/// ```
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The weight.
    pub gamma: Param<Tensor<1>>,
    /// Added to the mean square.
    pub epsilon: f64,
    /// Multiplies by `1 + gamma`.
    pub gemma: bool,
}

/// Makes an [`RmsNorm`], as [`burn::nn::RmsNormConfig`] does.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::{nn::*, *};
/// # let device = Device::flex();
/// let norm = RmsNormConfig::new(64).with_gemma(true).init(&device);
/// assert_eq!(norm.gamma.val().sum().into_scalar::<f32>(), 0.0);
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct RmsNormConfig {
    /// The width.
    pub d_model: usize,
    /// Added to the mean square. 1e-5 by default.
    pub epsilon: f64,
    /// Multiplies by `1 + gamma`, so gamma starts at 0.
    pub gemma: bool,
}

impl RmsNormConfig {
    /// The plain norm.
    pub fn new(d_model: usize) -> Self {
        Self { d_model, epsilon: 1e-5, gemma: false }
    }

    crate::setters::setters!(with_epsilon: epsilon = f64, with_gemma: gemma = bool);

    /// A norm that does not scale.
    pub fn init(&self, device: &Device) -> RmsNorm {
        let gamma = Param::from_tensor(Tensor::full(
            [self.d_model],
            if self.gemma { 0.0 } else { 1.0 },
            device,
        ));
        RmsNorm { gamma, epsilon: self.epsilon, gemma: self.gemma }
    }
}

impl From<burn::nn::RmsNorm> for RmsNorm {
    fn from(burn::nn::RmsNorm { gamma, epsilon }: burn::nn::RmsNorm) -> Self {
        Self { gamma, epsilon, gemma: false }
    }
}

impl RmsNorm {
    /// [`rms_norm`].
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        rms_norm(input, self.gamma.val(), self.options())
    }

    /// [`add_rms_norm`].
    #[track_caller]
    pub fn forward_add<const D: usize>(&self, input: Tensor<D>, residual: Tensor<D>) -> Normed<D> {
        add_rms_norm(input, residual, self.gamma.val(), self.options())
    }

    /// [`rms_norm_fp8`].
    #[track_caller]
    pub fn forward_fp8<const D: usize>(&self, input: Tensor<D>) -> Fp8Activations<D> {
        rms_norm_fp8(input, self.gamma.val(), self.options())
    }

    /// [`add_rms_norm_fp8`].
    #[track_caller]
    pub fn forward_add_fp8<const D: usize>(
        &self,
        input: Tensor<D>,
        residual: Tensor<D>,
    ) -> (Fp8Activations<D>, Tensor<D>) {
        add_rms_norm_fp8(input, residual, self.gamma.val(), self.options())
    }

    fn options(&self) -> NormOptions {
        NormOptions::new(self.epsilon as f32).with_gemma(self.gemma)
    }
}
