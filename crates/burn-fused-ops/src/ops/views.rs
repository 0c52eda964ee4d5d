//! Burn's device tensors as the buffers that launches take.

use crate::check::as_matrix;
use burn::{
    backend::{TensorMetadata, cubecl::dtype_to_storage_type},
    tensor::{DType, Shape},
};
use burn_cubecl::{
    kernel::{into_contiguous, untile},
    tensor::CubeTensor,
};
use fused_ops_kernels::{PerRow, Rows};

/// A tensor whose columns are adjacent and whose rows are evenly spaced.
pub struct Matrix {
    pub tensor: CubeTensor,
    stride: usize,
}

impl Matrix {
    /// Copies `tensor` only if its layout is not that already.
    pub fn new(tensor: CubeTensor) -> Self {
        let tensor = untile(tensor);
        if let Some(stride) = row_stride(&tensor) {
            return Self { tensor, stride };
        }
        let stride = as_matrix(&tensor.shape())[1];
        Self { tensor: into_contiguous(tensor), stride }
    }

    /// An unwritten matrix of this shape. Its rows are padded, so that any width is vectorised.
    pub fn sibling(&self, dtype: DType) -> Self {
        let CubeTensor { client, device, .. } = &self.tensor;
        Self::new(burn_cubecl::ops::numeric::empty_device_dtype(
            client.clone(),
            device.clone(),
            self.tensor.shape(),
            dtype,
        ))
    }

    /// Where an op on this matrix puts a result of `dtype`, unless it can write in place.
    pub fn output(&self, dtype: DType) -> Option<Self> {
        let [rows, width] = self.shape();
        let owned = self.tensor.can_mut() && (rows == 1 || self.stride >= width);
        (!owned || dtype != self.tensor.dtype).then(|| self.sibling(dtype))
    }

    pub fn shape(&self) -> [usize; 2] {
        as_matrix(&self.tensor.shape())
    }

    pub fn rows(&self) -> Rows {
        Rows::new(
            self.tensor.handle.clone(),
            dtype_to_storage_type(self.tensor.dtype),
            self.shape(),
            self.stride,
        )
    }
}

fn row_stride(tensor: &CubeTensor) -> Option<usize> {
    let mut axes = tensor.meta.shape().iter().zip(tensor.meta.strides().iter()).rev();
    let (&width, &column_stride) = axes.next()?;
    let mut leading = axes.filter(|&(&len, _)| len > 1);
    let (&rows, &stride) = leading.next().unwrap_or((&1, &width));
    let even = leading
        .try_fold(rows * stride, |span, (&len, &outer)| (outer == span).then_some(span * len));
    (even.is_some() && (column_stride == 1 || width == 1)).then_some(stride)
}

/// A one-dimensional tensor of 32-bit values.
pub fn per_row(tensor: CubeTensor) -> PerRow {
    assert_eq!(tensor.dtype.size(), 4, "a setting for each row has 32 bits");
    let stride = if tensor.meta.shape()[0] == 1 { 0 } else { tensor.meta.strides()[0] };
    PerRow { handle: tensor.handle, stride }
}

/// An unwritten tensor with no padding, on the device of `like`.
pub fn packed(like: &CubeTensor, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
    let (client, shape) = (like.client.clone(), shape.into());
    let handle = client.empty(shape.num_elements().max(1) * dtype.size());
    CubeTensor::new_contiguous(client, like.device.clone(), shape, handle, dtype)
}
