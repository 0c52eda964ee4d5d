//! The fallback: host loops over Flex's own storage.

use crate::{
    Filter, FusedOps, Plan, SoftmaxOptions,
    check::as_matrix,
    host::{self, Truncation},
};
use burn::{
    backend::{Flex, TensorMetadata, ops::FloatTensorOps, tensor::FloatTensor},
    tensor::{DType, Element},
};
use half::{bf16, f16};

type FlexTensor = FloatTensor<Flex>;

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
}

fn per_row<E: Element>(values: Option<FlexTensor>, off: E) -> impl Fn(usize) -> E {
    let values: Vec<E> = values.map_or(vec![off], |values| values.into_data().iter().collect());
    move |row| values[row % values.len()]
}

/// Passes each row to `rewrite` in f32. Flex copies the storage first if it is shared.
fn rewrite_rows(tensor: FlexTensor, rewrite: impl Fn(usize, &mut [f32])) -> FlexTensor {
    let [rows, width] = as_matrix(&tensor.shape());
    let packed = tensor.layout().contiguous_offsets() == Some((0, rows * width));
    let mut tensor = if packed { tensor } else { tensor.to_contiguous() };
    let len = rows * width;
    match tensor.dtype() {
        DType::F16 => {
            rewrite_as(&mut tensor.storage_mut()[..len], width, f16::to_f32, f16::from_f32, rewrite)
        }
        DType::BF16 => rewrite_as(
            &mut tensor.storage_mut()[..len],
            width,
            bf16::to_f32,
            bf16::from_f32,
            rewrite,
        ),
        _ => rewrite_as(&mut tensor.storage_mut()[..len], width, f32::from, f32::from, rewrite),
    }
    tensor
}

fn rewrite_as<E: Copy>(
    storage: &mut [E],
    width: usize,
    widen: impl Fn(E) -> f32,
    round: impl Fn(f32) -> E,
    rewrite: impl Fn(usize, &mut [f32]),
) {
    for (index, row) in storage.chunks_mut(width).enumerate() {
        let mut values: Vec<f32> = row.iter().copied().map(&widen).collect();
        rewrite(index, &mut values);
        for (stored, value) in row.iter_mut().zip(values) {
            // An unchanged NaN keeps its payload, which widening may have altered.
            if value.to_bits() != widen(*stored).to_bits() {
                *stored = round(value);
            }
        }
    }
}
