use super::{SOFTMAX, SoftmaxOps, SoftmaxOptions, tune::SoftmaxProblem};
use crate::support::{
    check::as_matrix,
    view::{View, packed, per_row},
};
use burn::backend::TensorMetadata;
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::softmax::{Softmax, SoftmaxBackward};

impl SoftmaxOps for CubeBackend {
    fn temperature_softmax(
        logits: CubeTensor,
        temperature: CubeTensor,
        options: SoftmaxOptions,
    ) -> CubeTensor {
        let ([rows, width], dtype) = (as_matrix(&logits.shape()), logits.dtype);
        let problem = SoftmaxProblem { width, dtype, options };
        let plan = SOFTMAX.accept(options.plan.for_launch(&problem, rows, &logits.client));
        let logits = View::matrix(logits);
        let output = logits.separate_output(options.output_dtype(dtype));
        let launch = Softmax {
            input: &logits.arg,
            output: output.as_ref().map(|output| &output.arg),
            temperatures: &per_row(temperature),
        };
        SOFTMAX.accept(launch.launch(&logits.tensor.client, plan));
        output.unwrap_or(logits).tensor
    }

    fn temperature_softmax_backward(
        probabilities: CubeTensor,
        gradient: CubeTensor,
        temperature: CubeTensor,
    ) -> CubeTensor {
        let output = packed(&probabilities, probabilities.shape(), probabilities.dtype);
        let [probabilities, gradient, output] = [probabilities, gradient, output].map(View::matrix);
        let launch = SoftmaxBackward {
            probabilities: &probabilities.arg,
            gradient: &gradient.arg,
            temperatures: &per_row(temperature),
            output: &output.arg,
        };
        SOFTMAX.accept(launch.launch(&output.tensor.client));
        output.tensor
    }
}
