//! A mixture of experts.

mod load;

use super::{Fp8Linear, Projection};
use crate::{
    ops::{
        activation::Activation,
        experts::{
            EXPERTS, ExpertsOptions, ExpertsProblem, Mix, Operands, Routing, RoutingConfig, route,
        },
        quantize::quantize_fp8,
    },
    support::error::{Error, require, require_dtype, within},
    tune::{Plan, Problem},
};
use burn::{
    module::{Module, Param},
    tensor::{DType, Device, Tensor},
};
use fused_ops_kernels::{
    common::blocks::BLOCK,
    gemm::{GroupedPlan, MAX_INPUTS, MAX_ROWS},
};

/// A mixture of experts (MoE), each a gated MLP: `Σ weight × down(act(gate(x)) × up(x))`, and perhaps a
/// shared expert that every token takes.
///
/// It reads only the experts that were chosen, and drops no token. Its launches depend on shapes alone, so it
/// replays in a graph, and the sum has the order of choice, so runs repeat bit for bit. It is for inference,
/// and has no gradient.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::{RoutingConfig, nn::Experts};
///
/// let device = Device::flex();
/// let (gate_up, down) = (Tensor::ones([16, 2 * 32, 64], &device), Tensor::ones([16, 64, 32], &device));
/// let experts = Experts::new(gate_up, down, RoutingConfig::new(2))?.quantize()?;
/// let (tokens, logits) = (Tensor::<2>::ones([5, 64], &device), Tensor::zeros([5, 16], &device));
/// assert_eq!(experts.forward(tokens, logits).dims(), [5, 64]);
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Experts {
    weights: Weights,
    bias: Option<Param<Tensor<1>>>,
    shared: Option<[Projection; 2]>,
    #[module(skip)]
    sizes: [usize; 3],
    #[module(skip)]
    routing: RoutingConfig,
    #[module(skip)]
    activation: Activation,
}

/// The gate and up projections, and then the down projections, as [`Operands`] has them.
#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "made once for each layer")]
enum Weights {
    Float([Param<Tensor<3>>; 2]),
    Fp8([Fp8Linear; 2]),
}

impl Experts {
    /// `gate_up` is `[experts, 2 × inner, hidden]`, with each expert's gate and then its up projection, and
    /// `down` is `[experts, hidden, inner]`. The gate is SiLU.
    ///
    /// # Errors
    /// If the two disagree in a size, their dtype or their device; a size is 0 or past the limits of
    /// [`linear`](crate::linear); or `routing` does not fit them.
    pub fn new(gate_up: Tensor<3>, down: Tensor<3>, routing: RoutingConfig) -> Result<Self, Error> {
        let (sizes @ [experts, hidden, inner], dtype, device) =
            (down.dims(), down.dtype(), down.device());
        require_dtype(dtype, &device)?;
        let wanted = ([experts, 2 * inner, hidden], dtype, device);
        let found = (gate_up.dims(), gate_up.dtype(), gate_up.device());
        require(
            found == wanted,
            "gate_up",
            format_args!("{wanted:?}, like `down`"),
            format_args!("{found:?}"),
        )?;
        require_sizes(sizes, routing)?;
        let weights = [gate_up, down]
            .map(|weight| Param::from_tensor(weight.detach()).set_require_grad(false));
        Ok(Self::holding(Weights::Float(weights), sizes, routing))
    }

    fn holding(weights: Weights, sizes: [usize; 3], routing: RoutingConfig) -> Self {
        Self {
            weights,
            bias: None,
            shared: None,
            sizes,
            routing,
            activation: Activation::SiluAndMul,
        }
    }

    /// Adds the bias of [`route`], which is kept in f32.
    ///
    /// # Errors
    /// If it has not one value for each expert.
    pub fn with_bias(self, bias: Tensor<1>) -> Result<Self, Error> {
        let ([found], experts) = (bias.dims(), self.sizes[0]);
        require(found == experts, "bias", format_args!("{experts} values"), found)?;
        let bias = Param::from_tensor(bias.cast(DType::F32).detach()).set_require_grad(false);
        Ok(Self { bias: Some(bias), ..self })
    }

    /// Adds an expert that every token takes, with a weight of 1. It may have a width of its own.
    ///
    /// # Errors
    /// If its projections do not fit each other, or the tokens.
    pub fn with_shared(self, gate_up: Projection, down: Projection) -> Result<Self, Error> {
        let (found @ [_, [_, inner]], hidden) = ([gate_up.dims(), down.dims()], self.sizes[1]);
        let wanted = [[2 * inner, hidden], [hidden, inner]];
        require(
            found == wanted,
            "shared",
            format_args!("projections of {wanted:?}"),
            format_args!("{found:?}"),
        )?;
        Ok(Self { shared: Some([gate_up, down].map(Module::no_grad)), ..self })
    }

    /// Sets the gate of every expert.
    ///
    /// # Errors
    /// If `activation` has none.
    pub fn with_activation(self, activation: Activation) -> Result<Self, Error> {
        require(
            activation.is_gated(),
            "activation",
            "a gated one",
            format_args!("{activation:?}"),
        )?;
        Ok(Self { activation, ..self })
    }

    /// In FP8, with any shared expert. Each projection of each expert is quantised on its own device, as by
    /// [`Fp8Linear::from_weight`].
    ///
    /// # Errors
    /// As that does.
    pub fn quantize(self) -> Result<Self, Error> {
        let [experts, hidden, inner] = self.sizes;
        let weights = match self.weights {
            Weights::Float([gate_up, down]) => Weights::Fp8([
                quantized(gate_up.val().reshape([2 * experts, inner, hidden]))?,
                quantized(down.val())?,
            ]),
            fp8 => fp8,
        };
        let shared = self.shared.map(|[gate_up, down]| Ok([gate_up.quantize()?, down.quantize()?]));
        Ok(Self { weights, shared: shared.transpose()?, ..self })
    }

    /// The experts, the width of a token, and the width of an expert's gate.
    pub fn dims(&self) -> [usize; 3] {
        self.sizes
    }

    /// Whether the routed experts are in FP8.
    pub fn is_fp8(&self) -> bool {
        matches!(self.weights, Weights::Fp8(_))
    }

    /// Routes `[.., hidden]` tokens by their `[.., experts]` logits, which may have any float dtype.
    ///
    /// # Panics
    /// If a tensor has the wrong shape, dtype or device, autodiff tracks one, or the tokens times `top_k` are
    /// over 2^22.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>, logits: Tensor<D>) -> Tensor<D> {
        let mut wanted = input.dims();
        wanted[D - 1] = self.sizes[0];
        EXPERTS.expect(
            logits.dims() == wanted,
            format_args!("logits of {wanted:?}"),
            logits.dims(),
        );
        let routing = route(logits, self.bias.as_ref().map(Param::val), self.routing);
        self.forward_routed(input, routing, ExpertsOptions::default())
    }

    /// As [`forward`](Self::forward), for tokens that have been routed.
    ///
    /// # Panics
    /// As that does, and if the device cannot run the plan.
    #[track_caller]
    pub fn forward_routed<const D: usize>(
        &self,
        input: Tensor<D>,
        routing: Routing,
        options: ExpertsOptions,
    ) -> Tensor<D> {
        let ([_, width], hidden) = (EXPERTS.rows("an input", &input), self.sizes[1]);
        let (dims, dtype, device) = (input.dims(), input.dtype(), input.device());
        EXPERTS.expect(width == hidden, format_args!("an input of width {hidden}"), width);
        EXPERTS.refuse_tracked("input", &input);
        let operands = match &self.weights {
            Weights::Float(weights) => {
                let weights = weights.each_ref().map(|weight| weight.val());
                for weight in &weights {
                    EXPERTS.expect(
                        weight.dtype() == dtype,
                        format_args!("an input in {:?}", weight.dtype()),
                        dtype,
                    );
                    EXPERTS.same_device("an input", device.clone(), &weight.device());
                    EXPERTS.refuse_tracked("weights", weight);
                }
                Operands::Float(input.clone(), weights)
            }
            Weights::Fp8(layers) => {
                EXPERTS.same_device("an input", device.clone(), &layers[0].device());
                Operands::Fp8(
                    quantize_fp8(input.clone()),
                    layers.each_ref().map(Fp8Linear::first_part),
                )
            }
        };
        let shared = self.shared.as_ref().map(|[gate_up, down]| match (gate_up, &operands) {
            (Projection::Float(layer), _) => {
                down.forward(layer.forward_activated(input, self.activation))
            }
            (Projection::Fp8(layer), Operands::Fp8(quantized, _)) => {
                down.forward_gated(self.activation, layer.forward(quantized.clone()))
            }
            _ => down.forward_gated(self.activation, gate_up.forward(input)),
        });
        let problem = self.problem(routing.ids.dims()[1], dtype);
        Mix { operands, routing, shared, problem }.run(dims, options, &device)
    }

    /// The plans that can run it on `tokens` of `dtype`, best guess first.
    pub fn plans(&self, tokens: usize, dtype: DType, device: &Device) -> Vec<Plan> {
        Plan::legal::<GroupedPlan>(self.problem(self.routing.top_k, dtype).shape(tokens), device)
    }

    fn problem(&self, choices: usize, dtype: DType) -> ExpertsProblem {
        ExpertsProblem {
            sizes: self.sizes,
            choices,
            dtype,
            is_fp8: self.is_fp8(),
            activation: self.activation,
        }
    }
}

fn require_sizes(
    [experts, hidden, inner]: [usize; 3],
    routing: RoutingConfig,
) -> Result<(), Error> {
    routing.validate(experts)?;
    let most = |parts: usize| MAX_INPUTS.min(MAX_ROWS / experts / parts / BLOCK * BLOCK);
    within("hidden", hidden, 1..=most(1))?;
    within("inner", inner, 1..=most(2)).map(drop)
}

/// No two of `[matrices, outputs, inputs]` share a block.
fn quantized(matrices: Tensor<3>) -> Result<Fp8Linear, Error> {
    let ([count, outputs, inputs], matrices) = (matrices.dims(), matrices.without_autodiff());
    let padded = outputs.next_multiple_of(BLOCK);
    let whole = if padded == outputs {
        matrices
    } else {
        let zeros = Tensor::zeros(
            [count, padded - outputs, inputs],
            (&matrices.device(), matrices.dtype()),
        );
        Tensor::cat(vec![matrices, zeros], 1)
    };
    Fp8Linear::from_weight(whole.reshape([count * padded, inputs]), None)
}
