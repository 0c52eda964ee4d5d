//! The checks of a call's tensors. They run in the caller's thread, as Fusion runs an op later.

use super::{
    error::{is_float, require_buffer},
    fault::fail,
};
use burn::tensor::{DType, Device, Int, Tensor};
use std::fmt::Debug;

/// Names an op in its panics.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Op(pub &'static str);

impl Op {
    #[track_caller]
    pub fn expect(self, holds: bool, wanted: std::fmt::Arguments<'_>, found: impl Debug) {
        if !holds {
            fail(format!("{}: wanted {wanted}, found {found:?}", self.0));
        }
    }

    #[track_caller]
    pub fn accept<T>(self, result: Result<T, impl std::fmt::Display>) -> T {
        match result {
            Ok(value) => value,
            Err(refusal) => fail(format!("{}: {refusal}", self.0)),
        }
    }

    /// Checks the dtype, and returns the number of rows and their width.
    #[track_caller]
    pub fn rows<const D: usize>(self, name: &str, tensor: &Tensor<D>) -> [usize; 2] {
        let dtype = tensor.dtype();
        self.expect(is_float(dtype), format_args!("{name} in f32, f16 or bf16"), dtype);
        as_matrix(&tensor.dims())
    }

    #[track_caller]
    pub fn same_device(self, name: &str, found: Device, wanted: &Device) {
        let (found, wanted) = (found.without_autodiff(), wanted.clone().without_autodiff());
        self.expect(found == wanted, format_args!("{name} on {wanted:?}"), found);
    }

    /// Checks a setting with a value for each row, or one for all.
    #[track_caller]
    pub fn per_row(self, name: &str, [len]: [usize; 1], rows: usize) {
        self.expect(
            len == 1 || len == rows,
            format_args!("one {name}, or one for each of {rows} rows"),
            len,
        );
    }

    /// Checks the dtype, and returns the tokens, the heads and the head size.
    #[track_caller]
    pub fn heads<const D: usize>(self, name: &str, tensor: &Tensor<D>) -> [usize; 3] {
        self.rows(name, tensor);
        self.expect(D >= 2, format_args!("{name} of [.., heads, head size]"), tensor.dims());
        as_heads(&tensor.dims())
    }

    /// Checks that `tensor` has these dimensions, and the dtype and device of `model`.
    #[track_caller]
    pub fn like<const D: usize>(
        self,
        name: &str,
        tensor: &Tensor<D>,
        model: &Tensor<D>,
        dims: [usize; D],
    ) {
        self.expect(tensor.dims() == dims, format_args!("{name} of {dims:?}"), tensor.dims());
        self.expect(
            tensor.dtype() == model.dtype(),
            format_args!("{name} in {:?}", model.dtype()),
            tensor.dtype(),
        );
        self.same_device(name, tensor.device(), &model.device());
    }

    #[track_caller]
    pub fn per_token(self, name: &str, values: &Tensor<1, Int>, tokens: usize, device: &Device) {
        self.expect(
            values.dims() == [tokens],
            format_args!("a {name} for each of {tokens} tokens"),
            values.dims()[0],
        );
        self.same_device(name, values.device(), device);
    }

    /// Checks that the device can hold a buffer that the op reads or makes.
    #[track_caller]
    pub fn buffer(self, elements: usize, dtype: DType, device: &Device) {
        self.accept(require_buffer(elements, dtype, device));
    }

    /// For ops on state, which must not be lent to a call that then panics.
    #[track_caller]
    pub fn refuse_tracked<const D: usize>(self, name: &str, tensor: &Tensor<D>) {
        self.untracked(name, is_tracked(tensor));
    }

    /// Refuses a tensor that autodiff tracks, rather than detach it silently.
    #[track_caller]
    pub fn untracked(self, name: &str, tracked: bool) {
        assert!(
            !tracked,
            "{}: has no gradient, but autodiff tracks its {name}; pass them `without_autodiff()`",
            self.0
        );
    }
}

#[cfg_attr(not(feature = "autodiff"), allow(unused_variables))]
pub(crate) fn is_tracked<const D: usize>(tensor: &Tensor<D>) -> bool {
    #[cfg(feature = "autodiff")]
    return tensor.is_tracked();
    #[cfg(not(feature = "autodiff"))]
    false
}

/// The leading dimensions as one, and the last.
pub(crate) fn as_matrix(dims: &[usize]) -> [usize; 2] {
    let (&width, leading) = dims.split_last().expect("Burn tensors have a dimension");
    [leading.iter().product(), width]
}

/// The last two dimensions, and the others as one.
pub(crate) fn as_heads(dims: &[usize]) -> [usize; 3] {
    let [rows, width] = as_matrix(dims);
    match *dims {
        [ref leading @ .., heads, _] => [leading.iter().product(), heads, width],
        _ => [1, rows, width],
    }
}
