//! A projection, with the op before it. In FP8 that op also quantises, so it takes no extra pass.

use burn::tensor::Tensor;
use burn_fused_ops::{
    linear,
    nn::{Fp8Linear, RmsNorm},
    silu_and_mul, silu_and_mul_fp8,
};

/// A projection.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "made once for each layer")]
pub enum Linear {
    /// `[outputs, inputs]`, as checkpoints store it.
    Float(Tensor<2>),
    /// In FP8.
    Fp8(Fp8Linear),
}

/// The residual stream, and a block's output that has yet to join it.
pub(super) struct Stream {
    pub residual: Tensor<2>,
    pub update: Option<Tensor<2>>,
}

impl Linear {
    /// With no op before it.
    pub fn forward(&self, input: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Float(weight) => linear(input, weight.clone(), None),
            Self::Fp8(layer) => layer.forward(input),
        }
    }

    /// Also returns the new residual.
    pub(super) fn after_norm(&self, norm: &RmsNorm, stream: Stream) -> (Tensor<2>, Tensor<2>) {
        let Stream { residual, update } = stream;
        match (self, update) {
            (Self::Fp8(layer), Some(update)) => {
                let (normed, residual) = norm.forward_add_fp8(update, residual);
                (layer.forward(normed), residual)
            }
            (Self::Fp8(layer), None) => {
                (layer.forward(norm.forward_fp8(residual.clone())), residual)
            }
            (Self::Float(_), Some(update)) => {
                let normed = norm.forward_add(update, residual);
                (self.forward(normed.output), normed.residual)
            }
            (Self::Float(_), None) => (self.forward(norm.forward(residual.clone())), residual),
        }
    }

    pub(super) fn after_gate(&self, gate_up: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Float(_) => self.forward(silu_and_mul(gate_up)),
            Self::Fp8(layer) => layer.forward(silu_and_mul_fp8(gate_up)),
        }
    }
}
