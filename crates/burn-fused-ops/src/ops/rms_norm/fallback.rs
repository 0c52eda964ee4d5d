//! The norm out of Burn's own ops, in f32.

use super::NormOptions;
use crate::support::{
    check::as_matrix,
    composition::{f32_row, row_scale},
};
use burn::{
    backend::{Backend, TensorMetadata, tensor::FloatTensor},
    tensor::{DType, FloatDType},
};

#[cfg(feature = "flex")]
impl super::RmsNormOps for burn::backend::Flex {}

pub fn normalize<B: Backend>(
    input: FloatTensor<B>,
    weight: FloatTensor<B>,
    options: NormOptions,
) -> FloatTensor<B> {
    let (dtype, gain) = (input.dtype(), gain::<B>(weight, input.rank(), options));
    let (normed, _) = unit_rows::<B>(input, options);
    B::float_cast(B::float_mul(normed, gain), dtype.into())
}

pub fn backward<B: Backend>(
    input: FloatTensor<B>,
    weight: FloatTensor<B>,
    gradient: FloatTensor<B>,
    options: NormOptions,
) -> (FloatTensor<B>, FloatTensor<B>) {
    let (dtypes, rank) = ([input.dtype(), weight.dtype()], input.rank());
    let ((normed, divisors), gradient) =
        (unit_rows::<B>(input, options), B::float_cast(gradient, FloatDType::F32));
    let gained = B::float_mul(gradient.clone(), gain::<B>(weight, rank, options));
    let mean = B::float_mean_dim(B::float_mul(gained.clone(), normed.clone()), rank - 1);
    let centred = B::float_sub(gained, B::float_mul(normed.clone(), mean));
    let of_input = divisors.into_iter().fold(centred, B::float_div);
    (
        B::float_cast(of_input, dtypes[0].into()),
        column_sums::<B>(B::float_mul(gradient, normed), dtypes[1]),
    )
}

/// Of all rows, in `dtype`.
pub fn column_sums<B: Backend>(terms: FloatTensor<B>, dtype: DType) -> FloatTensor<B> {
    let shape @ [_, width] = as_matrix(&terms.shape());
    let sums = B::float_sum_dim(B::float_reshape(terms, shape.into()), 0);
    B::float_cast(B::float_reshape(sums, [width].into()), dtype.into())
}

fn gain<B: Backend>(weight: FloatTensor<B>, rank: usize, options: NormOptions) -> FloatTensor<B> {
    B::float_add_scalar(f32_row::<B>(weight, rank), f32::from(options.gemma).into())
}

/// The rows over their RMS, and the two factors of that.
fn unit_rows<B: Backend>(
    input: FloatTensor<B>,
    options: NormOptions,
) -> (FloatTensor<B>, [FloatTensor<B>; 2]) {
    let (last, root) = (input.rank() - 1, options.epsilon.sqrt());
    let input = B::float_cast(input, FloatDType::F32);
    let scale = row_scale::<B>(input.clone(), root);
    let input = B::float_div(input, scale.clone());
    let root = B::float_mul_scalar(B::float_recip(scale.clone()), root.into());
    let mean_square = B::float_mean_dim(B::float_mul(input.clone(), input.clone()), last);
    let rms = B::float_sqrt(B::float_add(mean_square, B::float_mul(root.clone(), root)));
    (B::float_div(input, rms.clone()), [rms, scale])
}
