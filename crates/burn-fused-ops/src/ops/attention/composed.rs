//! The merge of two results, out of Burn's own ops, in f32.

use super::AttentionPart;
use burn::{
    backend::{Backend, TensorMetadata, tensor::FloatTensor},
    tensor::{FloatDType, Shape},
};

pub fn merge<B: Backend>(parts: [AttentionPart<B>; 2]) -> (FloatTensor<B>, FloatTensor<B>) {
    let (dtype, shape, logs) =
        (parts[0].output.dtype(), parts[0].output.shape(), parts[0].log_sum_exp.shape());
    let rows = Shape::from([logs.num_elements(), shape.num_elements() / logs.num_elements()]);
    let column =
        |part: &AttentionPart<B>| B::float_reshape(part.log_sum_exp.clone(), [rows[0], 1].into());
    let both = B::float_cat(parts.iter().map(column).collect(), 1);
    let top =
        B::float_clamp_min(B::float_max_dim(B::float_detach(both.clone()), 1), f32::MIN.into());
    let weight = |logs| B::float_exp(B::float_sub(logs, top.clone()));
    let total = B::float_sum_dim(weight(both), 1);
    let bools = burn::backend::get_device_settings::<B>(&top.device()).bool_dtype;
    let [first, second] = parts.map(|part| {
        let (log, output) = (column(&part), B::float_cast(part.output, FloatDType::F32));
        let is_empty =
            B::float_lower_elem(B::float_expand(log.clone(), rows.clone()), f32::MIN.into(), bools);
        let weighted = B::float_mul(
            B::float_reshape(output, rows.clone()),
            B::float_div(weight(log), total.clone()),
        );
        B::float_mask_fill(weighted, is_empty, 0.0.into())
    });
    let output = B::float_cast(B::float_reshape(B::float_add(first, second), shape), dtype.into());
    (output, B::float_reshape(B::float_add(top, B::float_log(total)), logs))
}
