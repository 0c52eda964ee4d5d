//! A projection, with the op before it. In FP8 that op also quantises, so it takes no extra pass.

use burn::{module::Module, tensor::Tensor};
use burn_fused_ops::{
    Activation, gelu_and_mul, gelu_tanh_and_mul,
    nn::{Fp8Linear, GemmaRmsNorm, Linear},
    silu_and_mul, silu_and_mul_fp8,
};

/// A linear layer.
#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "made once for each layer")]
pub enum Projection {
    /// In the model's dtype.
    Float(Linear),
    /// In FP8, which does not train.
    Fp8(Fp8Linear),
}

/// The residual stream, and an output that has yet to join it. The next norm does the addition.
pub struct Stream {
    pub residual: Tensor<2>,
    pub update: Option<Tensor<2>>,
}

impl Stream {
    /// Returns the norm of the whole, and the whole.
    pub fn normed(self, norm: &GemmaRmsNorm) -> (Tensor<2>, Tensor<2>) {
        let Some(update) = self.update else {
            return (norm.forward(self.residual.clone()), self.residual);
        };
        let normed = norm.forward_add(update, self.residual);
        (normed.output, normed.residual)
    }
}

impl Projection {
    /// With no op before it.
    pub fn forward(&self, input: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Float(layer) => layer.forward(input),
            Self::Fp8(layer) => layer.forward(input),
        }
    }

    /// Also returns the new residual.
    pub(super) fn after_norm(&self, norm: &GemmaRmsNorm, stream: Stream) -> (Tensor<2>, Tensor<2>) {
        let Self::Fp8(layer) = self else {
            let (normed, residual) = stream.normed(norm);
            return (self.forward(normed), residual);
        };
        let (normed, residual) = match stream.update {
            Some(update) => norm.forward_add_fp8(update, stream.residual),
            None => (norm.forward_fp8(stream.residual.clone()), stream.residual),
        };
        (layer.forward(normed), residual)
    }

    pub(super) fn after_gate(&self, gate: Activation, gate_up: Tensor<2>) -> Tensor<2> {
        match (self, gate) {
            (_, Activation::GeluAndMul) => self.forward(gelu_and_mul(gate_up)),
            (_, Activation::GeluTanhAndMul) => self.forward(gelu_tanh_and_mul(gate_up)),
            (Self::Float(layer), _) => layer.forward(silu_and_mul(gate_up)),
            (Self::Fp8(layer), _) => layer.forward(silu_and_mul_fp8(gate_up)),
        }
    }
}
