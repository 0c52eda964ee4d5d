use super::{Fp8Layer, GEMM, GemmOps, GemmOptions, backend::output_shape, tune::GemmProblem};
use crate::{ops::quantize::Fp8Rows, support::view::pitched};
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{
    common::blocks::{Blocks, Layout},
    gemm::{Gemm, Operands},
};

impl GemmOps for CubeBackend {
    fn fp8_gemm(input: Fp8Rows<Self>, layer: Fp8Layer<Self>, options: GemmOptions) -> CubeTensor {
        let Fp8Layer { words, scales, bias, dims: dims @ [outputs, _] } = layer;
        let (client, dtype, bias) =
            (&words.client, options.dtype.unwrap_or(input.dtype), bias.get());
        let problem = GemmProblem { dims, dtype };
        let plan = GEMM.accept(options.plan.for_launch(&problem, input.layout().rows, client));
        let output =
            pitched(&words, output_shape(&input.shape, outputs), Gemm::pitch(outputs), dtype);
        let weights = Blocks::new(words.handle.clone(), scales.handle, Layout::weights(dims));
        let gemm = Gemm {
            operands: Operands::Scaled([&input.blocks(), &weights]),
            bias: bias.as_ref().map(|bias| &bias.handle),
            gate: None,
            groups: None,
            output: &output.handle,
            dtype: dtype_to_storage_type(dtype),
        };
        GEMM.accept(gemm.launch(client, plan));
        output
    }
}
