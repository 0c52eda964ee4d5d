//! The fallback: host loops over Flex's own storage.

mod rope;
pub(crate) mod rows;
pub(crate) mod stores;

use super::{MaybeFloat, Placement, RopeSettings, RopeSources, Rotated, StoreLayout, composed};
use crate::{
    Activation, Filter, FusedOps, NormOptions, Plan, SoftmaxOptions,
    host::{self, Truncation, layers},
};
use burn::{
    backend::{Flex, TensorMetadata, ops::FloatTensorOps},
    tensor::DType,
};
use rows::{FlexTensor, added, packed, per_row, rewrite_rows, values};

impl FusedOps for Flex {
    fn temperature_softmax(
        logits: FlexTensor,
        temperature: FlexTensor,
        options: SoftmaxOptions,
    ) -> FlexTensor {
        let dtype = options.output_dtype(logits.dtype());
        let logits =
            if dtype == logits.dtype() { logits } else { Self::float_cast(logits, dtype.into()) };
        let temperature = per_row::<f32>(Some(temperature), 1.0);
        rewrite_rows(logits, |row, values| host::softmax(values, temperature(row)))
    }

    fn top_k_top_p(logits: FlexTensor, filter: Filter<Self>, _: Plan) -> FlexTensor {
        let (top_k, top_p) = filter.into_parts();
        let (top_k, top_p) = (per_row::<i32>(top_k, 0), per_row::<f32>(top_p, 1.0));
        rewrite_rows(logits, |row, values| {
            let top_k = top_k(row).max(0) as usize;
            host::mask(
                values,
                Truncation { temperature: 1.0, min_p: 0.0, top_k, top_p: top_p(row) },
            );
        })
    }

    fn rms_norm(
        input: FlexTensor,
        weight: FlexTensor,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> FlexTensor {
        let weight = values(weight);
        rewrite_rows(moved_into(output.get(), input), |_, row| {
            layers::rms_norm(row, &weight, options)
        })
    }

    fn add_rms_norm(
        input: FlexTensor,
        residual: FlexTensor,
        weight: FlexTensor,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> (FlexTensor, FlexTensor) {
        let residual = added(residual, input.clone());
        let output = MaybeFloat::Some(output.get().unwrap_or(input));
        (Self::rms_norm(residual.clone(), weight, output, options), residual)
    }

    fn activate(input: FlexTensor, output: MaybeFloat<Self>, activation: Activation) -> FlexTensor {
        if !activation.is_gated() {
            let input = moved_into(output.get(), input);
            return rewrite_rows(input, |_, row| {
                row.iter_mut().for_each(|x| *x = layers::activate(*x, activation))
            });
        }
        let output = output.get().unwrap_or_else(|| {
            FlexTensor::zeros(activation.output_shape(&input.shape()), input.dtype())
        });
        let input: Vec<f32> = values(input);
        rewrite_rows(output, |index, row| {
            let (gates, ups) = input[2 * index * row.len()..].split_at(row.len());
            for (result, (&gate, up)) in row.iter_mut().zip(gates.iter().zip(ups)) {
                *result = layers::activate(gate, activation) * up;
            }
        })
    }

    fn concat_heads(left: FlexTensor, right: FlexTensor) -> FlexTensor {
        composed::concat_heads::<Self>(left, right)
    }

    fn rope(
        rotated: Rotated<Self>,
        sources: RopeSources<Self>,
        settings: RopeSettings,
    ) -> Rotated<Self> {
        rope::rope(rotated, sources, settings)
    }

    fn scatter_kv(
        key_store: FlexTensor,
        value_store: FlexTensor,
        keys: FlexTensor,
        new_values: FlexTensor,
        ids: FlexTensor,
        layout: StoreLayout,
        placement: Placement,
    ) -> (FlexTensor, FlexTensor) {
        stores::scatter(
            [key_store, value_store],
            [keys, new_values],
            &values(ids),
            layout,
            placement,
        )
        .into()
    }

    fn gather_kv(
        key_store: FlexTensor,
        value_store: FlexTensor,
        ids: FlexTensor,
        layout: StoreLayout,
        shape: [usize; 3],
        dtype: DType,
    ) -> (FlexTensor, FlexTensor, FlexTensor, FlexTensor) {
        let [keys, values] =
            stores::gather([&key_store, &value_store], &values(ids), layout, shape, dtype);
        (key_store, value_store, keys, values)
    }

    fn upload(target: FlexTensor, values: Vec<i32>) -> FlexTensor {
        let mut target = packed(target);
        target.storage_mut()[..values.len()].copy_from_slice(&values);
        target
    }
}

/// `input`, in the memory of `output` if there is one.
fn moved_into(output: Option<FlexTensor>, input: FlexTensor) -> FlexTensor {
    let Some(output) = output else { return input };
    let input: Vec<f32> = values(input);
    rewrite_rows(output, |index, row| row.copy_from_slice(&input[index * row.len()..][..row.len()]))
}
