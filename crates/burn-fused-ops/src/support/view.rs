//! Burn's device tensors as the buffers that launches take.

use super::check::{as_heads, as_matrix};
use burn::{
    backend::{TensorMetadata, cubecl::dtype_to_storage_type, ops::FloatTensorOps},
    tensor::{DType, Shape, Slice},
};
use burn_cubecl::{
    CubeBackend,
    kernel::{into_contiguous, untile},
    ops::numeric::{empty_device_dtype, zeros_client},
    tensor::CubeTensor,
};
use fused_ops_kernels::common::{PerRow, TensorView};

/// A tensor as `[tokens, heads, width]`, with adjacent columns and evenly spaced tokens. Each
/// constructor copies the tensor only if its layout is not that already.
pub struct View {
    pub tensor: CubeTensor,
    /// What a launch takes.
    pub arg: TensorView,
    /// Whether it may be overwritten.
    pub is_owned: bool,
    /// The heads in its last dimension, if they are packed there.
    packs: Option<usize>,
}

impl View {
    /// Its last two dimensions are the heads and their width.
    pub fn heads(tensor: CubeTensor) -> Self {
        Self::fitted(untile(tensor)).unwrap_or_else(|tensor| Self::heads(contiguous(*tensor)))
    }

    /// Each row is a token with one head.
    pub fn matrix(tensor: CubeTensor) -> Self {
        Self::split(tensor, 1)
    }

    /// Its last dimension is `heads` heads.
    pub fn split(tensor: CubeTensor, heads: usize) -> Self {
        let ([tokens, width], (tensor, stride)) = (as_matrix(&tensor.shape()), even_rows(tensor));
        Self::over(tensor, [tokens, heads, width / heads], [stride, width / heads], Some(heads))
    }

    /// A caller's output tensor, as [`heads`](Self::heads), if it can be written as it is.
    pub fn writable(tensor: CubeTensor) -> Option<Self> {
        Self::fitted(untile(tensor)).ok().filter(|view| view.is_owned)
    }

    /// Where a result of this shape goes: here if possible, or else in a new tensor.
    pub fn successor(&self) -> Self {
        if self.is_owned {
            return Self { tensor: self.tensor.clone(), arg: self.arg.clone(), ..*self };
        }
        let tensor = packed(&self.tensor, self.tensor.shape(), self.tensor.dtype);
        match self.packs {
            Some(heads) => Self::split(tensor, heads),
            None => Self::heads(tensor),
        }
    }

    /// An unwritten matrix of this shape. Its rows are padded, so that any width is vectorised.
    pub fn padded_sibling(&self, dtype: DType) -> Self {
        let CubeTensor { client, device, .. } = &self.tensor;
        Self::matrix(empty_device_dtype(client.clone(), device.clone(), self.tensor.shape(), dtype))
    }

    /// Where an op on this matrix puts a result of `dtype`, unless it can write in place.
    pub fn separate_output(&self, dtype: DType) -> Option<Self> {
        (!self.is_owned || dtype != self.tensor.dtype).then(|| self.padded_sibling(dtype))
    }

    fn fitted(tensor: CubeTensor) -> Result<Self, Box<CubeTensor>> {
        let (shape, rank) = (as_heads(&tensor.shape()), tensor.rank());
        let head_stride = if rank > 1 { tensor.meta.strides()[rank - 2] } else { 0 };
        match even_stride(&tensor, 2) {
            Some(token_stride) => Ok(Self::over(tensor, shape, [token_stride, head_stride], None)),
            None => Err(Box::new(tensor)),
        }
    }

    fn over(
        tensor: CubeTensor,
        shape: [usize; 3],
        strides: [usize; 2],
        packs: Option<usize>,
    ) -> Self {
        // Asked before the argument shares the handle.
        let is_owned = tensor.can_mut() && tensor.is_nonoverlapping();
        let dtype = dtype_to_storage_type(tensor.dtype);
        let arg = TensorView::new(tensor.handle.clone(), dtype, shape, strides);
        Self { tensor, arg, is_owned, packs }
    }
}

/// `tensor` with adjacent columns and evenly spaced rows, and the stride of those.
pub fn even_rows(tensor: CubeTensor) -> (CubeTensor, usize) {
    let tensor = untile(tensor);
    match even_stride(&tensor, 1) {
        Some(stride) => (tensor, stride),
        None => {
            let [_, width] = as_matrix(&tensor.shape());
            (contiguous(tensor), width)
        }
    }
}

fn contiguous(tensor: CubeTensor) -> CubeTensor {
    copied(tensor, into_contiguous)
}

/// A copy of `tensor` in a buffer of its own, whose rows end in zeros up to a `multiple` of columns.
pub fn zero_padded(tensor: CubeTensor, multiple: usize) -> CubeTensor {
    copied(tensor, |tensor| {
        let (mut shape, last) = (tensor.shape(), tensor.rank() - 1);
        let slices: Vec<Slice> = shape.iter().map(|&len| Slice::from(0..len)).collect();
        shape[last] = shape[last].next_multiple_of(multiple);
        let zeros = zeros_client(tensor.client.clone(), tensor.device.clone(), shape, tensor.dtype);
        CubeBackend::float_slice_assign(zeros, &slices, tensor)
    })
}

/// `tensor` at the start of a buffer of whole words, with a row every `pitch` elements. What lies between
/// the rows is unwritten.
pub fn packed_rows(tensor: CubeTensor, pitch: usize) -> CubeTensor {
    let ([rows, width], size) = (as_matrix(&tensor.shape()), tensor.dtype.size());
    let bytes = (rows * pitch * size).next_multiple_of(size_of::<u32>());
    let (tensor, stride) = even_rows(tensor);
    let is_aligned = tensor.handle.offset_start.unwrap_or(0).is_multiple_of(16);
    if [width, stride] == [pitch; 2] && is_aligned && bytes as u64 <= tensor.handle.size_in_used() {
        return tensor;
    }
    copied(tensor, |tensor| {
        let (mut shape, last) = (tensor.shape(), tensor.rank() - 1);
        let slices: Vec<Slice> = shape.iter().map(|&len| Slice::from(0..len)).collect();
        shape[last] = pitch;
        let (client, device) = (tensor.client.clone(), tensor.device.clone());
        let handle = client.empty(bytes);
        let rows = CubeTensor::new_contiguous(client, device, shape, handle, tensor.dtype);
        CubeBackend::float_slice_assign(rows, &slices, tensor)
    })
}

fn copied(mut tensor: CubeTensor, copy: impl FnOnce(CubeTensor) -> CubeTensor) -> CubeTensor {
    let dtype = tensor.dtype;
    // On a CPU, even a copy of bf16 calls a rounding routine that libgcc lacks before 13.
    if dtype == DType::BF16 && tensor.client.properties().hardware.num_cpu_cores.is_some() {
        tensor.dtype = DType::U16;
    }
    let mut copy = copy(tensor);
    copy.dtype = dtype;
    copy
}

/// The one stride of all dimensions but the last `inner`, if they have one and columns are adjacent.
fn even_stride(tensor: &CubeTensor, inner: usize) -> Option<usize> {
    let axes = tensor.meta.shape().iter().zip(tensor.meta.strides().iter()).rev();
    let (&width, &column_stride) = axes.clone().next()?;
    let mut leading = axes.skip(inner).filter(|&(&len, _)| len > 1);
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

/// As [`packed`], with each row padded to `pitch`.
pub fn pitched(like: &CubeTensor, shape: Shape, pitch: usize, dtype: DType) -> CubeTensor {
    let mut padded = shape.clone();
    padded[shape.num_dims() - 1] = pitch;
    let mut tensor = packed(like, padded, dtype);
    *tensor.meta.shape_mut() = shape;
    tensor
}
