use super::{EXPERTS, ExpertsOps, ExpertsProblem, Mixture, RoutingConfig, routing::ROUTE};
use crate::{
    ops::{
        activation::function_of,
        gemm::Fp8Layer,
        linear::aligned,
        quantize::{Fp8Rows, QuantizeOps},
    },
    support::{
        arguments::MaybeFloat,
        check::as_matrix,
        view::{View, packed, per_row, pitched},
    },
};
use burn::{
    backend::{TensorMetadata, cubecl::dtype_to_storage_type},
    tensor::{DType, Shape},
};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{
    common::blocks::{Blocks, Layout},
    experts::{Combine, Route, Router, sort},
    gemm::{Destination, Gemm, GroupedPlan, Groups, Operands, TileTable},
};

impl ExpertsOps for CubeBackend {
    fn route(
        logits: CubeTensor,
        bias: MaybeFloat<Self>,
        config: RoutingConfig,
    ) -> (CubeTensor, CubeTensor) {
        let RoutingConfig { top_k: choices, sigmoid, groups, renormalize: renormalizes, scale } =
            config;
        let shape = [as_matrix(&logits.shape())[0], choices];
        let [ids, weights] = [DType::I32, DType::F32].map(|dtype| packed(&logits, shape, dtype));
        let (logits, bias) = (&View::matrix(logits).arg, bias.get().map(per_row));
        let route = Route { logits, bias, ids: &ids.handle, weights: &weights.handle, scale };
        ROUTE.accept(route.launch(&ids.client, Router { choices, sigmoid, groups, renormalizes }));
        (ids, weights)
    }

    fn mix_experts(
        input: CubeTensor,
        gate_up: CubeTensor,
        down: CubeTensor,
        mixture: Mixture<Self>,
    ) -> CubeTensor {
        let (shape, sorted) = (input.shape(), Sorted::new(mixture, input.dtype, false));
        let [input, gate_up, down] = [input, gate_up, down].map(aligned);
        let gated = aligned(sorted.multiply(Operands::Plain([&input.arg, &gate_up.arg]), true));
        let choices = sorted.multiply(Operands::Plain([&gated.arg, &down.arg]), false);
        sorted.combine(choices, shape)
    }

    fn mix_fp8_experts(
        input: Fp8Rows<Self>,
        gate_up: Fp8Layer<Self>,
        down: Fp8Layer<Self>,
        mixture: Mixture<Self>,
    ) -> CubeTensor {
        let sorted = Sorted::new(mixture, input.dtype, true);
        let [gate_up, down] = [gate_up, down].map(|layer| {
            Blocks::new(layer.words.handle, layer.scales.handle, Layout::weights(layer.dims))
        });
        let gated = sorted.gate_into_fp8(Operands::Scaled([&input.blocks(), &gate_up]));
        let choices = sorted.multiply(Operands::Scaled([&gated.blocks(), &down]), false);
        sorted.combine(choices, input.shape)
    }
}

/// A call whose choices have been dealt into tiles.
struct Sorted {
    ids: View,
    weights: View,
    shared: Option<View>,
    problem: ExpertsProblem,
    plan: GroupedPlan,
    table: TileTable,
}

impl Sorted {
    fn new(mixture: Mixture<CubeBackend>, dtype: DType, is_fp8: bool) -> Self {
        let Mixture { ids, weights, shared, sizes, activation, options } = mixture;
        let ([tokens, choices], ids) = (ids.shape().dims(), View::matrix(ids));
        let (problem, client) =
            (ExpertsProblem { sizes, choices, dtype, is_fp8, activation }, &ids.tensor.client);
        let plan = EXPERTS.accept(options.plan.for_launch(&problem, tokens, client));
        let table = EXPERTS.accept(sort(client, &ids.arg, sizes[0], plan));
        let (weights, shared) = (View::matrix(weights), shared.get().map(View::matrix));
        Self { ids, weights, shared, problem, plan, table }
    }

    /// `[tokens, choices, outputs]`.
    fn shape(&self, is_gated: bool) -> [usize; 3] {
        let ExpertsProblem { sizes: [_, hidden, inner], choices, .. } = self.problem;
        [self.ids.tensor.shape()[0], choices, if is_gated { inner } else { hidden }]
    }

    fn multiply(&self, operands: Operands<'_>, is_gated: bool) -> CubeTensor {
        let shape @ [.., outputs] = self.shape(is_gated);
        let output =
            pitched(&self.ids.tensor, shape.into(), Gemm::pitch(outputs), self.problem.dtype);
        self.launch(operands, is_gated, Destination::Floats(&output.handle));
        output
    }

    fn gate_into_fp8(&self, operands: Operands<'_>) -> Fp8Rows<CubeBackend> {
        let shape @ [.., inner] = self.shape(true);
        if !self.plan.0.quantizes(inner) {
            return CubeBackend::quantize_rows(self.multiply(operands, true), false);
        }
        let output = Fp8Rows::unwritten(&self.ids.tensor, shape.into(), self.problem.dtype);
        self.launch(operands, true, Destination::Quantized(&output.blocks()));
        output
    }

    /// The row of an id that is out of range stays unwritten.
    fn launch(&self, operands: Operands<'_>, is_gated: bool, output: Destination<'_>) {
        let ExpertsProblem { sizes: [count, ..], dtype, activation, .. } = self.problem;
        let [tokens, choices, outputs] = self.shape(is_gated);
        let gemm = Gemm {
            operands,
            bias: None,
            gate: is_gated.then(|| function_of(activation)),
            groups: Some(Groups {
                count,
                outputs,
                rows: tokens * choices,
                table: Some(&self.table),
            }),
            output,
            dtype: dtype_to_storage_type(dtype),
        };
        EXPERTS.accept(gemm.launch(&self.ids.tensor.client, self.plan.0));
    }

    fn combine(&self, choices: CubeTensor, shape: Shape) -> CubeTensor {
        let output = View::matrix(packed(&choices, shape, choices.dtype));
        let combine = Combine {
            choices: &View::heads(choices).arg,
            shared: self.shared.as_ref().map(|shared| &shared.arg),
            output: &output.arg,
            ids: &self.ids.arg,
            weights: &self.weights.arg,
            experts: self.problem.sizes[0],
        };
        EXPERTS.accept(combine.launch(&output.tensor.client));
        output.tensor
    }
}
