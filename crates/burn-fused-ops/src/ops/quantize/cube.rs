use super::{
    Fp8Rows, QUANTIZE, QuantizeOps,
    backend::{layout_of, quantized_shape},
};
use crate::{
    ops::rms_norm::{NORM, NormOptions, NormProblem},
    support::{
        check::as_matrix,
        view::{View, packed},
    },
    tune::Plan,
};
use burn::{
    backend::TensorMetadata,
    tensor::{DType, Shape},
};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{
    activation::Activation as Function,
    common::{
        Residual,
        blocks::{Blocks, Layout},
    },
    quantize::{QuantizeNorm, pointwise, quantize_weights},
};

impl QuantizeOps for CubeBackend {
    fn quantize_rows(input: CubeTensor, gated: bool) -> Fp8Rows<Self> {
        let output =
            Fp8Rows::unwritten(&input, quantized_shape(&input.shape(), gated), input.dtype);
        output.write(input, gated);
        output
    }

    fn quantize_norm(input: CubeTensor, weight: CubeTensor, options: NormOptions) -> Fp8Rows<Self> {
        launch_norm(input, None, weight, options)
    }

    fn quantize_add_norm(
        input: CubeTensor,
        residual: CubeTensor,
        weight: CubeTensor,
        options: NormOptions,
    ) -> (Fp8Rows<Self>, CubeTensor) {
        let before = View::matrix(residual);
        let after = before.successor();
        let residual = Residual { input: &before.arg, output: &after.arg };
        (launch_norm(input, Some(residual), weight, options), after.tensor)
    }

    fn quantize_weights(weight: CubeTensor) -> (CubeTensor, CubeTensor) {
        let layout = Layout::weights(as_matrix(&weight.shape()));
        let [words, scales] = [layout.codes() / size_of::<i32>(), layout.scales()]
            .map(|len| packed(&weight, [len], DType::I32));
        let output = Blocks::new(words.handle.clone(), scales.handle.clone(), layout);
        QUANTIZE.accept(quantize_weights(&words.client, &View::matrix(weight).arg, &output));
        (words, scales)
    }
}

fn launch_norm(
    input: CubeTensor,
    residual: Option<Residual<'_>>,
    weight: CubeTensor,
    options: NormOptions,
) -> Fp8Rows<CubeBackend> {
    let [rows, width] = as_matrix(&input.shape());
    // This kernel has nothing else to choose.
    let cube_dim = (options.plan != Plan::default()).then(|| {
        let problem = NormProblem::new(width, [input.dtype, weight.dtype], options);
        NORM.accept(options.plan.for_launch(&problem, rows, &input.client)).cube_dim()
    });
    let (output, input) =
        (Fp8Rows::unwritten(&input, input.shape(), input.dtype), View::matrix(input));
    let (weight, rms) = (&View::heads(weight).arg, options.rms());
    let norm = QuantizeNorm { input: &input.arg, residual, weight, rms, output: &output.blocks() };
    NORM.accept(norm.launch(&input.tensor.client, cube_dim));
    output
}

impl Fp8Rows<CubeBackend> {
    pub(crate) fn unwritten(like: &CubeTensor, shape: Shape, dtype: DType) -> Self {
        let layout = layout_of(&shape);
        let words = packed(like, [layout.codes() / size_of::<i32>()], DType::I32);
        Self { words, scales: packed(like, [layout.scales()], DType::F32), shape, dtype }
    }

    /// As [`quantize_rows`](QuantizeOps::quantize_rows), into these.
    pub(crate) fn write(&self, input: CubeTensor, gated: bool) {
        let (input, gate) = (View::matrix(input), gated.then_some(Function::Silu));
        QUANTIZE.accept(pointwise(&input.tensor.client, &input.arg, gate, &self.blocks()));
    }

    pub(crate) fn blocks(&self) -> Blocks {
        Blocks::new(self.words.handle.clone(), self.scales.handle.clone(), self.layout())
    }
}
