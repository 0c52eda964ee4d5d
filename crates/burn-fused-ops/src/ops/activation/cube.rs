use super::{Activation, FusedActivationOps};
use crate::support::{
    arguments::MaybeFloat,
    view::{View, packed},
};
use burn::backend::TensorMetadata;
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::activation::{Activate, ActivateBackward, Activation as Function};

impl FusedActivationOps for CubeBackend {
    fn activate(input: CubeTensor, output: MaybeFloat<Self>, activation: Activation) -> CubeTensor {
        let (input, gated) = (View::heads(input), activation.is_gated());
        let output = output.get().and_then(View::writable).unwrap_or_else(|| {
            if !gated {
                return input.successor();
            }
            let shape = activation.output_shape(&input.tensor.shape());
            View::heads(packed(&input.tensor, shape, input.tensor.dtype))
        });
        let function = function_of(activation);
        let launch =
            Activate { activation: function, gated, input: &input.arg, output: &output.arg };
        activation.op().accept(launch.launch(&input.tensor.client));
        output.tensor
    }

    fn activate_backward(
        input: CubeTensor,
        gradient: CubeTensor,
        activation: Activation,
    ) -> CubeTensor {
        let output = packed(&input, input.shape(), input.dtype);
        let [input, gradient, output] = [input, gradient, output].map(View::matrix);
        let launch = ActivateBackward {
            activation: function_of(activation),
            gated: activation.is_gated(),
            input: &input.arg,
            gradient: &gradient.arg,
            output: &output.arg,
        };
        activation.op().accept(launch.launch(&input.tensor.client));
        output.tensor
    }
}

pub fn function_of(activation: Activation) -> Function {
    match activation {
        Activation::SiluAndMul => Function::Silu,
        Activation::GeluAndMul => Function::Gelu,
        Activation::GeluTanhAndMul => Function::GeluTanh,
        Activation::GeluQuick => Function::GeluQuick,
    }
}
