//! Flex's storage, as rows of f32.

use super::check::as_matrix;
use burn::{
    backend::{Flex, TensorMetadata, tensor::FloatTensor},
    tensor::{DType, Element},
};
use half::{bf16, f16};

pub type FlexTensor = FloatTensor<Flex>;

/// Independent sums, which the compiler keeps in vectors.
const SUMS: usize = 16;

/// Its order depends on the length alone, unlike that of Flex's matmul.
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let [(left, left_rest), (right, right_rest)] = [left, right].map(<[f32]>::as_chunks::<SUMS>);
    let mut sums = [0.0; SUMS];
    for (left, right) in left.iter().zip(right) {
        for place in 0..SUMS {
            sums[place] += left[place] * right[place];
        }
    }
    let rest = left_rest.iter().zip(right_rest).map(|(left, right)| left * right);
    sums.into_iter().chain(rest).sum()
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
