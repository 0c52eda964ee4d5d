//! Host loops, for batch invariance, and for a few tokens and 16-bit weights. Widening all of those first
//! would take several times as long as the products.

use super::{
    LinearOps, LinearOptions,
    fallback::{project, project_heads},
};
use crate::{
    ops::gemm::output_shape,
    support::{
        arguments::MaybeFloat,
        check::{as_heads, as_matrix},
        flex::{FlexTensor, dot, in_order, values},
        invariance::planned_rows,
    },
};
use burn::{
    backend::{Flex, TensorMetadata},
    tensor::{DType, TensorData},
};
use half::{bf16, f16, slice::HalfFloatSliceExt};

const FEW_TOKENS: usize = 8;

impl LinearOps for Flex {
    fn fused_linear(
        input: FlexTensor,
        weight: FlexTensor,
        bias: MaybeFloat<Self>,
        _: LinearOptions,
    ) -> FlexTensor {
        let ([tokens, inputs], outputs) = (as_matrix(&input.shape()), weight.shape()[0]);
        let (dtype, shape) = (input.dtype(), output_shape(&input.shape(), outputs));
        if (dtype == DType::F32 || tokens > FEW_TOKENS) && planned_rows().is_none() {
            return project::<Self>(input, weight, bias);
        }
        let (input, weight) = (values::<f32>(input), in_order(weight));
        let mut sums = bias.get().map_or(vec![0.0; outputs], values::<f32>).repeat(tokens);
        let mut row = vec![0.0; inputs];
        for output in 0..outputs {
            let own = output * inputs..(output + 1) * inputs;
            match dtype {
                DType::F16 => weight.storage::<f16>()[own].convert_to_f32_slice(&mut row),
                DType::BF16 => weight.storage::<bf16>()[own].convert_to_f32_slice(&mut row),
                _ => row.copy_from_slice(&weight.storage::<f32>()[own]),
            }
            for (token, input) in input.chunks(inputs).enumerate() {
                sums[token * outputs + output] += dot(input, &row);
            }
        }
        FlexTensor::from_data(TensorData::new(sums, shape).convert_dtype(dtype))
    }

    fn batched_linear(input: FlexTensor, weight: FlexTensor, _: LinearOptions) -> FlexTensor {
        if planned_rows().is_none() {
            return project_heads::<Self>(input, weight);
        }
        let ([.., inputs], outputs) = (as_heads(&input.shape()), weight.shape()[1]);
        let (dtype, shape) = (input.dtype(), output_shape(&input.shape(), outputs));
        let [input, weight] = [input, weight].map(values::<f32>);
        let heads = input.chunks(inputs).zip(weight.chunks(outputs * inputs).cycle());
        let sums =
            heads.flat_map(|(head, rows)| rows.chunks(inputs).map(move |row| dot(head, row)));
        FlexTensor::from_data(TensorData::new(sums.collect(), shape).convert_dtype(dtype))
    }
}
