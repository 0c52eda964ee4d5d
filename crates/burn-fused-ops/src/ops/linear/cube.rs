use super::{LINEAR, LinearOps, LinearOptions, tune::LinearProblem};
use crate::{
    ops::gemm::output_shape,
    support::{
        arguments::MaybeFloat,
        check::as_matrix,
        view::{View, pitched, zero_padded},
    },
};
use burn::backend::{TensorMetadata, cubecl::dtype_to_storage_type};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::gemm::{Gemm, Operands};

impl LinearOps for CubeBackend {
    fn fused_linear(
        input: CubeTensor,
        weight: CubeTensor,
        bias: MaybeFloat<Self>,
        options: LinearOptions,
    ) -> CubeTensor {
        let (client, dtype) = (input.client.clone(), input.dtype);
        let ([tokens, _], dims @ [outputs, _]) =
            (as_matrix(&input.shape()), as_matrix(&weight.shape()));
        let plan =
            LINEAR.accept(options.plan.for_launch(&LinearProblem { dims, dtype }, tokens, &client));
        let output =
            pitched(&input, output_shape(&input.shape(), outputs), Gemm::pitch(outputs), dtype);
        let ([input, weight], bias) = ([input, weight].map(aligned), bias.get().map(View::matrix));
        let gemm = Gemm {
            operands: Operands::Plain([&input.arg, &weight.arg]),
            bias: bias.as_ref().map(|bias| &bias.tensor.handle),
            output: &output.handle,
            dtype: dtype_to_storage_type(dtype),
        };
        LINEAR.accept(gemm.launch(&client, plan));
        output
    }
}

fn aligned(tensor: CubeTensor) -> View {
    let view = View::matrix(tensor);
    if Operands::is_aligned(&view.arg) {
        return view;
    }
    let values = Operands::ALIGNMENT / view.tensor.dtype.size();
    View::matrix(zero_padded(view.tensor, values))
}
