//! A host loop for a few tokens and 16-bit weights. Widening all the weights first would take several
//! times as long as the products.

use super::{LinearOps, LinearOptions, fallback::project};
use crate::{
    ops::gemm::output_shape,
    support::{
        arguments::MaybeFloat,
        check::as_matrix,
        flex::{FlexTensor, in_order, values},
    },
};
use burn::{
    backend::{Flex, TensorMetadata},
    tensor::{DType, TensorData},
};
use half::{bf16, f16, slice::HalfFloatSliceExt};

const FEW_TOKENS: usize = 4;
/// Independent sums, which the compiler keeps in vectors.
const SUMS: usize = 16;

impl LinearOps for Flex {
    fn fused_linear(
        input: FlexTensor,
        weight: FlexTensor,
        bias: MaybeFloat<Self>,
        _: LinearOptions,
    ) -> FlexTensor {
        let ([tokens, inputs], outputs) = (as_matrix(&input.shape()), weight.shape()[0]);
        let (dtype, shape) = (input.dtype(), output_shape(&input.shape(), outputs));
        if dtype == DType::F32 || tokens > FEW_TOKENS {
            return project::<Self>(input, weight, bias);
        }
        let (input, weight) = (values::<f32>(input), in_order(weight));
        let mut sums = bias.get().map_or(vec![0.0; outputs], values::<f32>).repeat(tokens);
        let mut row = vec![0.0; inputs];
        for output in 0..outputs {
            let own = output * inputs..(output + 1) * inputs;
            if dtype == DType::F16 {
                weight.storage::<f16>()[own].convert_to_f32_slice(&mut row);
            } else {
                weight.storage::<bf16>()[own].convert_to_f32_slice(&mut row);
            }
            for (token, input) in input.chunks(inputs).enumerate() {
                sums[token * outputs + output] += dot(input, &row);
            }
        }
        FlexTensor::from_data(TensorData::new(sums, shape).convert_dtype(dtype))
    }
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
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
