//! A result of attention with its log-sum-exp, and the merge of two.

use super::{AttentionOps, AttentionPart};
use crate::support::check::Op;
use burn::{
    backend::Dispatch,
    tensor::{DType, Tensor},
};

pub(super) const MERGE: Op = Op("merge_attention");

/// What [`KvCache::attend_with`](crate::KvCache::attend_with) gives.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Attended<const D: usize> {
    /// The weighted values.
    pub output: Tensor<D>,
    /// `[tokens, query_heads]` in f32: the natural logarithm of the softmax's denominator, over the scaled
    /// scores and any sink. It is -inf where there are neither.
    pub log_sum_exp: Tensor<2>,
}

impl<const D: usize> Attended<D> {
    /// From the two tensors.
    pub fn new(output: Tensor<D>, log_sum_exp: Tensor<2>) -> Self {
        Self { output, log_sum_exp }
    }
}

/// The attention over two disjoint sets of keys, from that over each. A part whose log-sum-exp is -inf
/// adds nothing, even if its output holds NaN. Give any sinks to one part only.
///
/// # Panics
/// If the parts differ in shape, dtype or device, or a log-sum-exp does not fit its output.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::{Attended, merge_attention};
///
/// let device = Device::flex();
/// let part = |value| Attended::<3>::new(Tensor::full([1, 1, 1], value, &device), Tensor::zeros([1, 1], &device));
/// assert_eq!(merge_attention(part(2.0), part(6.0)).output.into_scalar::<f32>(), 4.0);
/// ```
#[track_caller]
pub fn merge_attention<const D: usize>(first: Attended<D>, second: Attended<D>) -> Attended<D> {
    let (dims, logs @ [tokens, heads]) = (first.output.dims(), first.log_sum_exp.dims());
    let [rows, width] = MERGE.rows("an output", &first.output);
    MERGE.like("an output", &second.output, &first.output, dims);
    let is_packed = rows == tokens && width.is_multiple_of(heads);
    let fits = is_packed || (D > 1 && dims[D - 2] == heads && rows == tokens * heads);
    MERGE.expect(fits, format_args!("a log-sum-exp for each head of {dims:?}"), logs);
    let dtype = first.log_sum_exp.dtype();
    MERGE.expect(dtype == DType::F32, format_args!("a log-sum-exp in F32"), dtype);
    MERGE.same_device("a log-sum-exp", first.log_sum_exp.device(), &first.output.device());
    MERGE.like("a log-sum-exp", &second.log_sum_exp, &first.log_sum_exp, logs);
    MERGE.expect(width > 0 || tokens * heads == 0, format_args!("heads with columns"), dims);
    if tokens * heads == 0 {
        return first;
    }
    let [first, second] = [first, second].map(|part| AttentionPart::<Dispatch> {
        output: part.output.into_dispatch(),
        log_sum_exp: part.log_sum_exp.into_dispatch(),
    });
    let (output, log_sum_exp) = Dispatch::merge_attention(first, second);
    Attended::new(Tensor::from_dispatch(output), Tensor::from_dispatch(log_sum_exp))
}
