use super::{NORM, NormOptions, NormProblem, RmsNormOps, fallback::column_sums};
use crate::support::{
    arguments::MaybeFloat,
    check::as_matrix,
    view::{View, packed},
};
use burn::{backend::TensorMetadata, tensor::DType};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{
    common::Residual,
    rms_norm::{Norm, NormBackward},
};

impl RmsNormOps for CubeBackend {
    fn rms_norm(
        input: CubeTensor,
        weight: CubeTensor,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> CubeTensor {
        launch(input, None, weight, output.get(), options)
    }

    fn add_rms_norm(
        input: CubeTensor,
        residual: CubeTensor,
        weight: CubeTensor,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> (CubeTensor, CubeTensor) {
        let before = View::heads(residual);
        let after = before.successor();
        let residual = Residual { input: &before.arg, output: &after.arg };
        (launch(input, Some(residual), weight, output.get(), options), after.tensor)
    }

    fn rms_norm_backward(
        input: CubeTensor,
        weight: CubeTensor,
        gradient: CubeTensor,
        options: NormOptions,
    ) -> (CubeTensor, CubeTensor) {
        let [rows, width] = as_matrix(&input.shape());
        let partials =
            packed(&input, [NormBackward::partial_rows(&input.client, rows), width], DType::F32);
        let output = packed(&input, input.shape(), input.dtype);
        let [input, weight, gradient, output, partials] =
            [input, weight, gradient, output, partials].map(View::matrix);
        let launch = NormBackward {
            input: &input.arg,
            gradient: &gradient.arg,
            weight: &weight.arg,
            rms: options.rms(),
            output: &output.arg,
            partials: &partials.arg,
        };
        NORM.accept(launch.launch(&input.tensor.client));
        (output.tensor, column_sums::<Self>(partials.tensor, weight.tensor.dtype))
    }
}

fn launch(
    input: CubeTensor,
    residual: Option<Residual<'_>>,
    weight: CubeTensor,
    output: Option<CubeTensor>,
    options: NormOptions,
) -> CubeTensor {
    let [rows, width] = as_matrix(&input.shape());
    let problem = NormProblem::new(width, [input.dtype, weight.dtype], options);
    let plan = NORM.accept(options.plan.for_launch(&problem, rows, &input.client));
    let input = View::heads(input);
    let output = output.and_then(View::writable).unwrap_or_else(|| input.successor());
    let weight = &View::heads(weight).arg;
    let norm =
        Norm { input: &input.arg, output: &output.arg, residual, weight, rms: options.rms() };
    NORM.accept(norm.launch(&input.tensor.client, plan));
    output.tensor
}
