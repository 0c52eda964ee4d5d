//! The kernels, for every CubeCL runtime.

mod layers;

use super::{
    MaybeFloat, Placement, RopeSettings, RopeSources, Rotated, StoreLayout,
    views::{HeadView, Matrix, packed, per_row},
};
use crate::{
    Activation, Filter, FusedOps, NormOptions, Plan, SoftmaxOptions, check::Op, mask::MASK,
    softmax::SOFTMAX,
};
use burn::tensor::DType;
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{Hardware, mask, softmax, store, upload};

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

    fn rms_norm(
        input: CubeTensor,
        weight: CubeTensor,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> CubeTensor {
        layers::rms_norm(input, None, weight, output.get(), options).0
    }

    fn add_rms_norm(
        input: CubeTensor,
        residual: CubeTensor,
        weight: CubeTensor,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> (CubeTensor, CubeTensor) {
        let (output, residual) =
            layers::rms_norm(input, Some(residual), weight, output.get(), options);
        (output, residual.expect("a residual that goes in comes out"))
    }

    fn activate(input: CubeTensor, output: MaybeFloat<Self>, activation: Activation) -> CubeTensor {
        layers::activate(input, output.get(), activation)
    }

    fn concat_heads(left: CubeTensor, right: CubeTensor) -> CubeTensor {
        Op("concat_heads").accept(layers::concat_heads(left, right))
    }

    fn rope(
        rotated: Rotated<Self>,
        sources: RopeSources<Self>,
        settings: RopeSettings,
    ) -> Rotated<Self> {
        layers::rope(rotated, sources, settings)
    }

    fn scatter_kv(
        key_store: CubeTensor,
        value_store: CubeTensor,
        keys: CubeTensor,
        values: CubeTensor,
        ids: CubeTensor,
        layout: StoreLayout,
        placement: Placement,
    ) -> (CubeTensor, CubeTensor) {
        let slots = layers::slots([&key_store, &value_store], ids, layout, placement);
        let [keys, values] = [keys, values].map(HeadView::new);
        Op("scatter_kv").accept(store::scatter(
            &key_store.client,
            [&keys.heads, &values.heads],
            &slots,
        ));
        (key_store, value_store)
    }

    fn gather_kv(
        key_store: CubeTensor,
        value_store: CubeTensor,
        ids: CubeTensor,
        layout: StoreLayout,
        shape: [usize; 3],
        dtype: DType,
    ) -> (CubeTensor, CubeTensor, CubeTensor, CubeTensor) {
        let slots = layers::slots([&key_store, &value_store], ids, layout, Placement::DIRECT);
        let [keys, values] = [(); 2].map(|()| HeadView::new(packed(&key_store, shape, dtype)));
        Op("gather_kv").accept(store::gather(
            &key_store.client,
            [&keys.heads, &values.heads],
            &slots,
        ));
        (key_store, value_store, keys.tensor, values.tensor)
    }

    fn upload(target: CubeTensor, values: Vec<i32>) -> CubeTensor {
        let writable = target.can_mut() && target.is_contiguous();
        let target = if writable { target } else { packed(&target, [values.len()], DType::I32) };
        upload::launch(&target.client, &values, &target.handle);
        target
    }
}
