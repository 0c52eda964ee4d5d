//! The softmax's gradient out of Burn's own ops, in f32.

use crate::support::check::as_matrix;
use burn::{
    backend::{Backend, TensorMetadata, get_device_settings, tensor::FloatTensor},
    tensor::FloatDType,
};

pub fn backward<B: Backend>(
    probabilities: FloatTensor<B>,
    gradient: FloatTensor<B>,
    temperature: FloatTensor<B>,
) -> FloatTensor<B> {
    let (dtype, shape) = (probabilities.dtype(), probabilities.shape());
    let bools = get_device_settings::<B>(&probabilities.device()).bool_dtype;
    let zero_where = |values: FloatTensor<B>, zeros: &FloatTensor<B>| {
        B::float_mask_fill(
            values,
            B::float_equal_elem(zeros.clone(), 0.0.into(), bools),
            0.0.into(),
        )
    };
    let [shares, gradient] = [probabilities, gradient].map(|rows| {
        B::float_reshape(B::float_cast(rows, FloatDType::F32), as_matrix(&shape).into())
    });
    // A token that cannot be drawn adds nothing, though its logarithm's gradient is infinite.
    let weighed =
        |values: FloatTensor<B>| zero_where(B::float_mul(shares.clone(), values), &shares);
    let mean = B::float_sum_dim(weighed(gradient.clone()), 1);
    let column = [temperature.shape()[0], 1];
    let temperature = B::float_reshape(temperature, column.into());
    let slope = zero_where(B::float_recip(temperature.clone()), &temperature);
    let result = B::float_mul(weighed(B::float_sub(gradient, mean)), slope);
    B::float_reshape(B::float_cast(result, dtype.into()), shape)
}
