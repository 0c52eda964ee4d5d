//! A linear layer in either format, with the op before it. In FP8 that op also quantises, so it takes no
//! extra pass.

use super::{Fp8Linear, Linear};
use crate::{
    ops::{
        activation::{Activation, activate},
        quantize::silu_and_mul_fp8,
    },
    support::error::Error,
};
use burn::{
    module::{Module, Param},
    tensor::Tensor,
};

/// A linear layer, for a model that runs in FP8 or not.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::{Activation, nn::{LinearConfig, Projection}};
///
/// let device = Device::flex();
/// let down = Projection::Float(LinearConfig::new(8, 4).init(&device)).quantize()?;
/// assert_eq!(down.forward_gated(Activation::SiluAndMul, Tensor::<2>::ones([3, 16], &device)).dims(), [3, 4]);
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "made once for each layer")]
pub enum Projection {
    /// In the model's dtype.
    Float(Linear),
    /// In FP8, which does not train.
    Fp8(Fp8Linear),
}

impl Projection {
    /// In FP8, if it is not already.
    ///
    /// # Errors
    /// As [`Fp8Linear::from_weight`].
    pub fn quantize(self) -> Result<Self, Error> {
        let Self::Float(Linear { weight, bias }) = self else { return Ok(self) };
        Fp8Linear::from_weight(weight.val().transpose(), bias.as_ref().map(Param::val))
            .map(Self::Fp8)
    }

    /// The outputs and the inputs.
    pub fn dims(&self) -> [usize; 2] {
        match self {
            Self::Float(layer) => layer.weight.val().transpose().dims(),
            Self::Fp8(layer) => layer.dims(),
        }
    }

    /// That of its layer.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        match self {
            Self::Float(layer) => layer.forward(input),
            Self::Fp8(layer) => layer.forward(input),
        }
    }

    /// Projects the `activation` of `input`.
    #[track_caller]
    pub fn forward_gated<const D: usize>(
        &self,
        activation: Activation,
        input: Tensor<D>,
    ) -> Tensor<D> {
        match (self, activation) {
            (Self::Fp8(layer), Activation::SiluAndMul) => layer.forward(silu_and_mul_fp8(input)),
            _ => self.forward(activate(None, input, activation)),
        }
    }
}
