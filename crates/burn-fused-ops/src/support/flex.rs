//! Flex's storage, as rows of f32.

use super::check::as_matrix;
use burn::{
    backend::{Flex, TensorMetadata, ops::FloatTensorOps, tensor::FloatTensor},
    tensor::{DType, Element, FloatDType},
};
use half::{bf16, f16};

pub type FlexTensor = FloatTensor<Flex>;

/// The weights that are widened at once, which stay in a core's L2 cache.
const BLOCK_WEIGHTS: usize = 1 << 16;

/// `tokens × weightsᵀ` in f32, a token at a time. Flex's matmul orders its sums by the number of rows, and
/// would widen all the weights first.
pub fn products_by_token(tokens: FlexTensor, weights: &FlexTensor) -> Vec<f32> {
    let ([count, inputs], outputs) = (as_matrix(&tokens.shape()), weights.shape()[0]);
    let tokens = in_order(Flex::float_reshape(
        Flex::float_cast(tokens, FloatDType::F32),
        [count, inputs].into(),
    ));
    let (mut sums, height) = (vec![0.0; count * outputs], BLOCK_WEIGHTS.div_ceil(inputs));
    for first in (0..outputs).step_by(height) {
        let height = height.min(outputs - first);
        let block =
            Flex::float_cast(weights.narrow(0, first, height), FloatDType::F32).transpose(0, 1);
        for token in 0..count {
            let products = Flex::float_matmul(tokens.narrow(0, token, 1), block.clone());
            sums[token * outputs + first..][..height].copy_from_slice(products.storage());
        }
    }
    sums
}

/// In row-major order.
pub fn values<E: Element>(tensor: FlexTensor) -> Vec<E> {
    tensor.into_data().try_into_vec_as().expect("Flex converts between its dtypes")
}

/// A setting for each row, or `off` without a tensor.
pub fn row_setting<E: Element>(tensor: Option<FlexTensor>, off: E) -> impl Fn(usize) -> E {
    let values = tensor.map_or(vec![off], values);
    move |row| values[row % values.len()]
}

/// `tensor`, with its elements in order at the start of its storage.
pub fn in_order(tensor: FlexTensor) -> FlexTensor {
    let packed = tensor.layout().contiguous_offsets() == Some((0, tensor.shape().num_elements()));
    if packed { tensor } else { tensor.to_contiguous() }
}

/// Passes each row to `rewrite` in f32. Flex copies the storage first if it is shared.
pub fn rewrite_rows(tensor: FlexTensor, rewrite: impl Fn(usize, &mut [f32])) -> FlexTensor {
    let [rows, width] = as_matrix(&tensor.shape());
    let (mut tensor, len) = (in_order(tensor), rows * width);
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
