use super::{
    LINEAR, LinearOps, LinearOptions,
    batched::{BATCHED, BatchedProblem},
    tune::LinearProblem,
};
use crate::{
    ops::{
        activation::{Activation, function_of},
        gemm::output_shape,
    },
    support::{
        arguments::MaybeFloat,
        check::as_matrix,
        view::{View, pitched, zero_padded},
    },
};
use burn::backend::{TensorMetadata, cubecl::dtype_to_storage_type};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::gemm::{Destination, Gemm, Groups, Operands};

impl LinearOps for CubeBackend {
    fn fused_linear(
        input: CubeTensor,
        weight: CubeTensor,
        bias: MaybeFloat<Self>,
        options: LinearOptions,
    ) -> CubeTensor {
        multiply([input, weight], bias.get(), None, options)
    }

    fn gated_linear(
        input: CubeTensor,
        weight: CubeTensor,
        activation: Activation,
        options: LinearOptions,
    ) -> CubeTensor {
        multiply([input, weight], None, Some(activation), options)
    }

    fn batched_linear(input: CubeTensor, weight: CubeTensor, options: LinearOptions) -> CubeTensor {
        let (client, dtype, [rows, _]) =
            (input.client.clone(), input.dtype, as_matrix(&input.shape()));
        let dims @ [heads, outputs, _] = weight.shape().dims();
        let plan = BATCHED.accept(options.plan.for_launch(
            &BatchedProblem { dims, dtype },
            rows / heads,
            &client,
        ));
        let output =
            pitched(&input, output_shape(&input.shape(), outputs), Gemm::pitch(outputs), dtype);
        let [input, weight] = [input, weight].map(aligned);
        let gemm = Gemm {
            operands: Operands::Plain([&input.arg, &weight.arg]),
            bias: None,
            gate: None,
            groups: Some(Groups { count: heads, outputs, rows, table: None }),
            output: Destination::Floats(&output.handle),
            dtype: dtype_to_storage_type(dtype),
        };
        BATCHED.accept(gemm.launch(&client, plan.0));
        output
    }
}

fn multiply(
    [input, weight]: [CubeTensor; 2],
    bias: Option<CubeTensor>,
    gate: Option<Activation>,
    options: LinearOptions,
) -> CubeTensor {
    let (client, dtype) = (input.client.clone(), input.dtype);
    let ([tokens, _], dims @ [rows, _]) = (as_matrix(&input.shape()), as_matrix(&weight.shape()));
    let outputs = if gate.is_some() { rows / 2 } else { rows };
    let plan =
        LINEAR.accept(options.plan.for_launch(&LinearProblem { dims, dtype }, tokens, &client));
    let output =
        pitched(&input, output_shape(&input.shape(), outputs), Gemm::pitch(outputs), dtype);
    let ([input, weight], bias) = ([input, weight].map(aligned), bias.map(View::matrix));
    let gemm = Gemm {
        operands: Operands::Plain([&input.arg, &weight.arg]),
        bias: bias.as_ref().map(|bias| &bias.tensor.handle),
        gate: gate.map(function_of),
        groups: None,
        output: Destination::Floats(&output.handle),
        dtype: dtype_to_storage_type(dtype),
    };
    LINEAR.accept(gemm.launch(&client, plan));
    output
}

/// A matrix as a GEMM takes it.
pub fn aligned(tensor: CubeTensor) -> View {
    let view = View::matrix(tensor);
    if Operands::is_aligned(&view.arg) {
        return view;
    }
    let values = Operands::ALIGNMENT / view.tensor.dtype.size();
    View::matrix(zero_padded(view.tensor, values))
}
