//! The gate or the norm by its own fallback in f32, and then a host loop, as Burn has no FP8.

use super::{Fp8Rows, Matrix, Packed, QuantizeOps, backend::layout_of};
use crate::{
    ops::{
        activation::{Activation, FusedActivationOps},
        rms_norm::{NormOptions, normalize},
    },
    support::{
        arguments::MaybeFloat,
        check::as_matrix,
        composition::{rounded_sum, written_over},
        flex::{FlexTensor, values},
        from_host::flat,
    },
};
use burn::{
    backend::{Flex, TensorMetadata, ops::FloatTensorOps},
    tensor::FloatDType,
};
use fused_ops_kernels::common::blocks::{BLOCK, Layout};

impl QuantizeOps for Flex {
    fn quantize_rows(input: FlexTensor, gated: bool) -> Fp8Rows<Self> {
        let (dtype, mut input) = (input.dtype(), Self::float_cast(input, FloatDType::F32));
        if gated {
            input = Self::activate(input, MaybeFloat::None, Activation::SiluAndMul);
        }
        let shape = input.shape();
        let matrix = Matrix::quantize(&values(input), as_matrix(&shape), 1);
        let Packed { words, scales } = Packed::new([&matrix], layout_of(&shape));
        let [words, scales] = [flat(words), flat(scales)].map(FlexTensor::from_data);
        Fp8Rows { words, scales, shape, dtype }
    }

    fn quantize_norm(input: FlexTensor, weight: FlexTensor, options: NormOptions) -> Fp8Rows<Self> {
        let (dtype, input) = (input.dtype(), Self::float_cast(input, FloatDType::F32));
        Fp8Rows { dtype, ..Self::quantize_rows(normalize::<Self>(input, weight, options), false) }
    }

    fn quantize_add_norm(
        input: FlexTensor,
        residual: FlexTensor,
        weight: FlexTensor,
        options: NormOptions,
    ) -> (Fp8Rows<Self>, FlexTensor) {
        let sum = rounded_sum::<Self>(input, residual.clone());
        (Self::quantize_norm(sum.clone(), weight, options), written_over::<Self>(residual, sum))
    }

    fn quantize_weights(weight: FlexTensor) -> (FlexTensor, FlexTensor) {
        let shape = as_matrix(&weight.shape());
        let matrix = Matrix::quantize(&values(weight), shape, BLOCK);
        let Packed { words, scales } = Packed::new([&matrix], Layout::weights(shape));
        [words, bytemuck::cast_vec(scales)].map(|words| FlexTensor::from_data(flat(words))).into()
    }
}
