//! A mixture of experts (MoE): routing, and the experts' gated MLPs.

#[cfg(feature = "autodiff")]
mod autodiff;
mod backend;
#[cfg(feature = "kernels")]
mod cube;
#[cfg(feature = "flex")]
mod fallback;
mod routing;
mod tune;

pub use backend::{ExpertsOps, Mixture};
pub use routing::{Routing, RoutingConfig, route};
pub use tune::ExpertsProblem;

use crate::{
    ops::{gemm::Fp8Layer, quantize::Fp8Activations},
    support::{
        arguments::{MaybeFloat, bare, returned, to_i32},
        check::{Op, as_matrix},
        setters::setters,
    },
    tune::Plan,
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Tensor},
};
use fused_ops_kernels::{
    common::blocks::Layout,
    experts::{MAX_CHOICES, MAX_SORTED},
    gemm::Gemm,
};

pub const EXPERTS: Op = Op("Experts");

/// The options of [`Experts::forward_routed`](crate::nn::Experts::forward_routed).
///
/// ```
/// # use burn_fused_ops::{ExpertsOptions, Plan};
/// assert_eq!(ExpertsOptions::default().plan, Plan::default());
/// ```
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct ExpertsOptions {
    /// How the work is laid over the device.
    pub plan: Plan,
}

impl ExpertsOptions {
    setters!(with_plan: plan = Plan);
}

/// The tokens, and then the gate and up projections and the down projections of all experts.
#[allow(clippy::large_enum_variant, reason = "made once a call")]
pub enum Operands<const D: usize> {
    Float(Tensor<D>, [Tensor<3>; 2]),
    /// Each projection of each expert is padded to whole blocks of outputs.
    Fp8(Fp8Activations<D>, [Fp8Layer<Dispatch>; 2]),
}

/// One call. The caller has checked the operands, and the shared expert's output, against `problem`.
pub struct Mix<const D: usize> {
    pub operands: Operands<D>,
    pub routing: Routing,
    pub shared: Option<Tensor<D>>,
    pub problem: ExpertsProblem,
}

impl<const D: usize> Mix<D> {
    #[track_caller]
    pub fn run(self, dims: [usize; D], options: ExpertsOptions, device: &Device) -> Tensor<D> {
        let ([tokens, _], problem) = (as_matrix(&dims), self.problem);
        self.check(tokens, device);
        if tokens == 0 {
            return Tensor::empty(dims, (device, problem.dtype));
        }
        let mixture = Mixture {
            ids: to_i32(self.routing.ids.without_autodiff()).into_dispatch(),
            weights: bare(self.routing.weights.cast(DType::F32)),
            shared: MaybeFloat::of(self.shared.map(Tensor::without_autodiff)),
            sizes: problem.sizes,
            activation: problem.activation,
            options: options
                .with_plan(EXPERTS.accept(options.plan.resolve(&problem, tokens, device))),
        };
        let output = match self.operands {
            Operands::Float(input, [gate_up, down]) => {
                Dispatch::mix_experts(bare(input), bare(gate_up), bare(down), mixture)
            }
            Operands::Fp8(input, [gate_up, down]) => {
                Dispatch::mix_fp8_experts(input.operand(), gate_up, down, mixture)
            }
        };
        returned(output, device)
    }

    #[track_caller]
    fn check(&self, tokens: usize, device: &Device) {
        let (Routing { ids, weights }, ExpertsProblem { sizes, choices, dtype, .. }) =
            (&self.routing, self.problem);
        let ([_, hidden, inner], rows) = (sizes, tokens * choices);
        let wanted = format_args!("1 to {MAX_CHOICES} ids for each of {tokens} tokens");
        EXPERTS.expect(
            ids.dims()[0] == tokens && (1..=MAX_CHOICES).contains(&choices),
            wanted,
            ids.dims(),
        );
        EXPERTS.expect(
            weights.dims() == ids.dims(),
            format_args!("a weight for each id"),
            weights.dims(),
        );
        EXPERTS.expect(rows <= MAX_SORTED, format_args!("at most {MAX_SORTED} ids"), rows);
        EXPERTS.same_device("ids", ids.device(), device);
        EXPERTS.same_device("weights", weights.device(), device);
        EXPERTS.refuse_tracked("weights", weights);
        EXPERTS.buffer(rows * Gemm::pitch(hidden.max(inner)), dtype, device);
        EXPERTS.buffer(Layout::activations([rows, inner]).codes(), DType::U8, device);
    }
}
