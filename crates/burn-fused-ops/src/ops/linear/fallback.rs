//! The projection out of Burn's own ops, in f32.

use super::{LinearOps, LinearOptions};
use crate::{
    ops::{activation::Activation, gemm::output_shape},
    support::{
        arguments::MaybeFloat,
        check::{as_heads, as_matrix},
        composition::f32_row,
    },
};
use burn::{
    backend::{Backend, TensorMetadata, tensor::FloatTensor},
    tensor::FloatDType,
};

pub fn project<B: Backend>(
    input: FloatTensor<B>,
    weight: FloatTensor<B>,
    bias: MaybeFloat<B>,
) -> FloatTensor<B> {
    let (dtype, shape) = (input.dtype(), output_shape(&input.shape(), weight.shape()[0]));
    let rows = as_matrix(&input.shape()).into();
    let [input, weight] = [input, weight].map(|matrix| B::float_cast(matrix, FloatDType::F32));
    let mut sums = B::float_matmul(B::float_reshape(input, rows), B::float_transpose(weight));
    if let Some(bias) = bias.get() {
        sums = B::float_add(sums, f32_row::<B>(bias, 2));
    }
    B::float_reshape(B::float_cast(sums, dtype.into()), shape)
}

pub fn project_gated<B: LinearOps>(
    input: FloatTensor<B>,
    weight: FloatTensor<B>,
    activation: Activation,
    options: LinearOptions,
) -> FloatTensor<B> {
    let (dtype, input) = (input.dtype(), B::float_cast(input, FloatDType::F32));
    let sums = B::fused_linear(input, weight, MaybeFloat::None, options);
    B::float_cast(B::activate(sums, MaybeFloat::None, activation), dtype.into())
}

pub fn project_heads<B: Backend>(input: FloatTensor<B>, weight: FloatTensor<B>) -> FloatTensor<B> {
    let (dtype, shape) = (input.dtype(), output_shape(&input.shape(), weight.shape()[1]));
    let heads = as_heads(&input.shape()).into();
    let [input, weight] = [input, weight].map(|matrix| B::float_cast(matrix, FloatDType::F32));
    let by_head = B::float_swap_dims(B::float_reshape(input, heads), 0, 1);
    let sums = B::float_swap_dims(B::float_matmul(by_head, B::float_transpose(weight)), 0, 1);
    B::float_reshape(B::float_cast(sums, dtype.into()), shape)
}
