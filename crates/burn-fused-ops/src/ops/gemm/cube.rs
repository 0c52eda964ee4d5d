use super::{Fp8Layer, GEMM, GemmOps, GemmOptions, backend::output_shape, tune::GemmProblem};
use crate::{
    ops::quantize::{Fp8Rows, QuantizeOps},
    support::{arguments::MaybeInt, view::pitched},
    tune::Plan,
};
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{
    activation::Activation,
    common::{
        Hardware,
        blocks::{Blocks, Layout},
    },
    gemm::{Destination, Gemm, Operands},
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
            output: Destination::Floats(&output.handle),
            dtype: dtype_to_storage_type(dtype),
        };
        GEMM.accept(gemm.launch(client, plan));
        output
    }

    fn gated_fp8_gemm(input: Fp8Rows<Self>, layer: Fp8Layer<Self>, plan: Plan) -> Fp8Rows<Self> {
        let (client, dims @ [outputs, inputs]) = (&layer.words.client.clone(), layer.dims);
        let (tokens, dtype) = (input.layout().rows, input.dtype);
        let fused = GEMM
            .accept(plan.for_launch(&GemmProblem { dims, dtype }, tokens, client))
            .quantizing(&Hardware::of(client), [tokens, outputs, inputs]);
        let (Some(fused), MaybeInt::None) = (fused, &layer.bias) else {
            let both = Self::fp8_gemm(input, layer, GemmOptions::default().with_plan(plan));
            return Self::quantize_rows(both, true);
        };
        let output =
            Fp8Rows::unwritten(&layer.words, output_shape(&input.shape, outputs / 2), dtype);
        let weights = Blocks::new(layer.words.handle, layer.scales.handle, Layout::weights(dims));
        let gemm = Gemm {
            operands: Operands::Scaled([&input.blocks(), &weights]),
            bias: None,
            gate: Some(Activation::Silu),
            groups: None,
            output: Destination::Quantized(&output.blocks()),
            dtype: dtype_to_storage_type(dtype),
        };
        GEMM.accept(gemm.launch(client, fused));
        output
    }
}
