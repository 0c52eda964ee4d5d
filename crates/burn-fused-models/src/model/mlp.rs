//! The second half of a block.

use super::stream::Stream;
use burn::{module::Module, tensor::Tensor};
use burn_fused_ops::{
    Activation,
    nn::{Experts, GemmaRmsNorm, Linear, Projection},
};

/// A block's MLP.
#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "made once for each layer")]
pub enum Mlp {
    /// The gate and the up projection as one layer, and then the down projection.
    Dense([Projection; 2]),
    /// A mixture of experts, which does not train.
    Sparse(SparseMlp),
}

/// A router and its experts.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct SparseMlp {
    /// Gives each token's logits, in a dtype of its own. It is never FP8.
    pub router: Linear,
    /// With any shared expert.
    pub experts: Experts,
}

impl Mlp {
    /// Returns its output, and the new residual.
    pub(super) fn forward(
        &self,
        stream: Stream,
        norm: &GemmaRmsNorm,
        gate: Activation,
    ) -> (Tensor<2>, Tensor<2>) {
        match self {
            Self::Dense([Projection::Float(gate_up), down]) => {
                let (normed, residual) = stream.normed(norm);
                (down.forward(gate_up.forward_activated(normed, gate)), residual)
            }
            Self::Dense([Projection::Fp8(gate_up), Projection::Fp8(down)])
                if gate == Activation::SiluAndMul =>
            {
                let (normed, residual) = stream.quantized(norm);
                (down.forward(gate_up.forward_silu_and_mul(normed)), residual)
            }
            Self::Dense([gate_up, down]) => {
                let (both, residual) = stream.projected(norm, gate_up);
                (down.forward_gated(gate, both), residual)
            }
            Self::Sparse(SparseMlp { router, experts }) => {
                let (normed, residual) = stream.normed(norm);
                let logits = router.forward(normed.clone().cast(router.weight.val().dtype()));
                (experts.forward(normed, logits), residual)
            }
        }
    }

    pub(super) fn is_fp8(&self) -> bool {
        match self {
            Self::Dense([gate_up, _]) => matches!(gate_up, Projection::Fp8(_)),
            Self::Sparse(sparse) => sparse.experts.is_fp8(),
        }
    }
}
