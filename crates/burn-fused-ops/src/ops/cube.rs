//! The kernels, for every CubeCL runtime.

use super::views::{Matrix, per_row};
use crate::{Filter, FusedOps, Plan, SoftmaxOptions, mask::MASK, softmax::SOFTMAX};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{Hardware, mask, softmax};

impl FusedOps for CubeBackend {
    fn temperature_softmax(
        logits: CubeTensor,
        temperature: CubeTensor,
        options: SoftmaxOptions,
    ) -> CubeTensor {
        let logits = Matrix::new(logits);
        let output = logits.output(options.output_dtype(logits.tensor.dtype));
        let client = &logits.tensor.client;
        let plan = SOFTMAX.accept(options.plan.softmax(&Hardware::of(client), logits.shape()));
        let output_rows = output.as_ref().map(Matrix::rows);
        SOFTMAX.accept(softmax::launch(
            client,
            plan,
            &logits.rows(),
            output_rows.as_ref(),
            &per_row(temperature),
        ));
        output.unwrap_or(logits).tensor
    }

    fn top_k_top_p(logits: CubeTensor, filter: Filter<Self>, plan: Plan) -> CubeTensor {
        let logits = Matrix::new(logits);
        let output = logits.output(logits.tensor.dtype);
        let client = &logits.tensor.client;
        let plan = MASK.accept(plan.selection(&Hardware::of(client), logits.shape()));
        let output_rows = output.as_ref().map(Matrix::rows);
        let (top_k, top_p) = filter.into_parts();
        let (top_k, top_p) = (top_k.map(per_row), top_p.map(per_row));
        MASK.accept(mask::launch(
            client,
            plan,
            &logits.rows(),
            output_rows.as_ref(),
            top_k.as_ref(),
            top_p.as_ref(),
        ));
        output.unwrap_or(logits).tensor
    }
}
