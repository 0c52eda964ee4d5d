//! The residual stream, and the norms that read it. In FP8 a norm also quantises, so that takes no extra
//! pass.

use burn::tensor::Tensor;
use burn_fused_ops::{
    Fp8Activations,
    nn::{GemmaRmsNorm, Projection},
};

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

    /// Returns the projection of that norm, and the whole.
    pub fn projected(self, norm: &GemmaRmsNorm, projection: &Projection) -> (Tensor<2>, Tensor<2>) {
        let Projection::Fp8(layer) = projection else {
            let (normed, residual) = self.normed(norm);
            return (projection.forward(normed), residual);
        };
        let (normed, residual) = self.quantized(norm);
        (layer.forward(normed), residual)
    }

    /// As [`normed`](Self::normed), in FP8.
    pub fn quantized(self, norm: &GemmaRmsNorm) -> (Fp8Activations<2>, Tensor<2>) {
        match self.update {
            Some(update) => norm.forward_add_fp8(update, self.residual),
            None => (norm.forward_fp8(self.residual.clone()), self.residual),
        }
    }
}
