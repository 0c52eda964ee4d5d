//! Burn has no FP8, so each block is widened on the host, and goes through Flex's own matmul.

use super::{Fp8Layer, GemmOps, GemmOptions, backend::output_shape};
use crate::{
    ops::quantize::Fp8Rows,
    support::{
        flex::{FlexTensor, products_by_token, values},
        invariance::planned_rows,
    },
};
use burn::{
    backend::{Flex, ops::FloatTensorOps},
    tensor::TensorData,
};
use cubecl::e4m3;
use fused_ops_kernels::common::blocks::{BLOCK, CHUNK, Layout};

impl GemmOps for Flex {
    fn fp8_gemm(input: Fp8Rows<Self>, layer: Fp8Layer<Self>, options: GemmOptions) -> FlexTensor {
        let [tokens, outputs] =
            [input.layout().rows, layer.dims[0]].map(|rows| Vec::from_iter(0..rows));
        let mut sums = products(&input, &tokens, &layer, &outputs);
        if let Some(bias) = layer.bias.get() {
            let bias = as_f32(&bias)[..outputs.len()].iter().cycle();
            sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
        }
        let sums =
            FlexTensor::from_data(TensorData::new(sums, output_shape(&input.shape, outputs.len())));
        Self::float_cast(sums, options.dtype.unwrap_or(input.dtype).into())
    }
}

/// `[tokens, outputs]`, for those rows of each, with no bias.
pub fn products(
    input: &Fp8Rows<Flex>,
    tokens: &[usize],
    layer: &Fp8Layer<Flex>,
    outputs: &[usize],
) -> Vec<f32> {
    let (left, right) = (input.layout(), Layout::weights(layer.dims));
    let table: [f32; 256] = std::array::from_fn(|code| e4m3::from_bits(code as u8).to_f32());
    let mut sums = vec![0.0f32; tokens.len() * outputs.len()];
    for block in 0..left.blocks {
        let (activations, token_scales) =
            widened([&input.words, &input.scales], left, tokens, block, &table);
        let (weights, output_scales) =
            widened([&layer.words, &layer.scales], right, outputs, block, &table);
        let products = match planned_rows() {
            Some(_) => products_by_token(activations, &weights),
            None => values(Flex::float_matmul(activations, weights.transpose(0, 1))),
        };
        let rows = sums.chunks_mut(outputs.len()).zip(products.chunks(outputs.len()));
        for ((sums, products), token_scale) in rows.zip(token_scales) {
            for ((sum, product), output_scale) in sums.iter_mut().zip(products).zip(&output_scales)
            {
                *sum += product * (token_scale * output_scale);
            }
        }
    }
    sums
}

/// Of a tensor of f32, or of their bits.
fn as_f32(tensor: &FlexTensor) -> &[f32] {
    bytemuck::cast_slice(tensor.bytes())
}

/// One block of `rows` as `[rows, 128]`, and each row's scale.
fn widened(
    [words, scales]: [&FlexTensor; 2],
    layout: Layout,
    rows: &[usize],
    block: usize,
    table: &[f32; 256],
) -> (FlexTensor, Vec<f32>) {
    let (codes, scales) = (words.bytes(), as_f32(scales));
    let mut values = vec![0.0f32; rows.len() * BLOCK];
    for (index, chunk) in values.as_chunks_mut::<CHUNK>().0.iter_mut().enumerate() {
        let (row, column) = (rows[index * CHUNK / BLOCK], index * CHUNK % BLOCK);
        let codes = &codes[layout.code_index(row, block * BLOCK + column)..][..CHUNK];
        *chunk = std::array::from_fn(|place| table[usize::from(codes[place])]);
    }
    let scales = rows.iter().map(|&row| scales[layout.scale_index(row, block)]);
    (FlexTensor::from_data(TensorData::new(values, [rows.len(), BLOCK])), scales.collect())
}
