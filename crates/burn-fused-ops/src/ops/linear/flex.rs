//! A token at a time, for batch invariance, and for a few tokens, where that is faster.

use super::{
    LinearOps, LinearOptions,
    fallback::{project, project_heads},
};
use crate::{
    ops::gemm::output_shape,
    support::{
        arguments::MaybeFloat,
        check::{as_heads, as_matrix},
        flex::{FlexTensor, in_order, products_by_token, values},
        invariance::planned_rows,
    },
};
use burn::{
    backend::{Flex, TensorMetadata, ops::FloatTensorOps},
    tensor::TensorData,
};

const FEW_TOKENS: usize = 8;

impl LinearOps for Flex {
    fn fused_linear(
        input: FlexTensor,
        weight: FlexTensor,
        bias: MaybeFloat<Self>,
        _: LinearOptions,
    ) -> FlexTensor {
        let ([tokens, _], outputs) = (as_matrix(&input.shape()), weight.shape()[0]);
        let (dtype, shape) = (input.dtype(), output_shape(&input.shape(), outputs));
        if tokens > FEW_TOKENS && planned_rows().is_none() {
            return project::<Self>(input, weight, bias);
        }
        let mut sums = products_by_token(input, &in_order(weight));
        let bias = bias.get().map_or(Vec::new(), values::<f32>);
        sums.iter_mut().zip(bias.iter().cycle()).for_each(|(sum, bias)| *sum += bias);
        FlexTensor::from_data(TensorData::new(sums, shape).convert_dtype(dtype))
    }

    fn batched_linear(input: FlexTensor, weight: FlexTensor, _: LinearOptions) -> FlexTensor {
        if planned_rows().is_none() {
            return project_heads::<Self>(input, weight);
        }
        let (dims @ [tokens, heads, inputs], outputs) =
            (as_heads(&input.shape()), weight.shape()[1]);
        let (dtype, shape) = (input.dtype(), output_shape(&input.shape(), outputs));
        let (input, mut sums) =
            (Self::float_reshape(input, dims.into()), vec![0.0; tokens * heads * outputs]);
        for head in 0..heads {
            let weight =
                in_order(Self::float_reshape(weight.narrow(0, head, 1), [outputs, inputs].into()));
            let products = products_by_token(input.narrow(1, head, 1), &weight);
            let own = sums.chunks_mut(outputs).skip(head).step_by(heads);
            own.zip(products.chunks(outputs))
                .for_each(|(sums, products)| sums.copy_from_slice(products));
        }
        FlexTensor::from_data(TensorData::new(sums, shape).convert_dtype(dtype))
    }
}
