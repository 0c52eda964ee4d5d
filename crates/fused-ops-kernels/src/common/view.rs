//! The strided tensors that launches take, and their form inside a kernel.

use super::{
    Hardware, Refusal,
    cast::{narrow, to_f32},
};
use cubecl::{prelude::*, server::Handle};

/// The widest load that GPUs have.
pub(crate) const VECTOR_BYTES: usize = 16;

/// `[tokens, heads, width]` on the device, with adjacent columns. A matrix has one head.
#[derive(Debug, Clone)]
pub struct TensorView {
    pub(crate) handle: Handle,
    pub(crate) dtype: ElemType,
    pub(crate) shape: [usize; 3],
    /// In elements, as are the strides of a token and of a head.
    start: usize,
    strides: [usize; 2],
}

impl TensorView {
    /// # Panics
    /// If the shape is empty or overruns the buffer. Unchecked launches rely on this.
    pub fn new(handle: Handle, dtype: ElemType, shape: [usize; 3], strides: [usize; 2]) -> Self {
        let token_stride = if shape[0] == 1 { 0 } else { strides[0] };
        let strides = [token_stride, if shape[1] == 1 { token_stride } else { strides[1] }];
        Self { handle, dtype, shape, start: 0, strides }.checked()
    }

    /// `count` of the heads, from `first`.
    pub fn select(&self, first: usize, count: usize) -> Self {
        let [tokens, _, width] = self.shape;
        Self {
            shape: [tokens, count, width],
            start: self.start + first * self.strides[1],
            ..self.clone()
        }
        .checked()
    }

    /// One row that serves each of `count` heads.
    pub fn broadcast(&self, count: usize) -> Self {
        let [tokens, heads, width] = self.shape;
        let head_stride = if heads == count { self.strides[1] } else { 0 };
        Self {
            shape: [tokens, count, width],
            strides: [self.strides[0], head_stride],
            ..self.clone()
        }
    }

    pub(crate) fn rows(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    pub(crate) fn width(&self) -> usize {
        self.shape[2]
    }

    /// The elements from a row of a matrix to the next.
    pub(crate) fn row_stride(&self) -> usize {
        self.strides[0]
    }

    /// Whether every row of a matrix is whole aligned vectors. The last may reach into its padding.
    pub(crate) fn fits_vector(&self, vector: usize) -> bool {
        let start = self.handle.offset_start.unwrap_or(0) as usize / self.dtype.size();
        (start | self.row_stride()).is_multiple_of(vector)
            && self.holds(self.width().next_multiple_of(vector))
    }

    /// For a kernel that indexes a matrix by its row stride alone.
    pub(crate) fn matrix_buffer(&self) -> BufferArg {
        whole_buffer(self.matrix_handle(), self.dtype.size())
    }

    pub(crate) fn matrix_handle(&self) -> &Handle {
        assert!(self.start == 0 && self.shape[1] == 1, "{self:?} is not a matrix");
        &self.handle
    }

    /// [`matrix_buffer`](Self::matrix_buffer), as 32-bit words.
    pub(crate) fn word_buffer(&self) -> BufferArg {
        whole_buffer(self.matrix_handle(), size_of::<u32>())
    }

    /// The buffer of an op's result: `output`, or else this matrix, bound first in the launch.
    pub(crate) fn result_buffer(&self, output: Option<&Self>) -> BufferArg {
        output.map_or_else(|| BufferArg::alias(0, self.elements()), Self::matrix_buffer)
    }

    pub(crate) fn assert_matrix(&self, [rows, width]: [usize; 2]) {
        assert_eq!(self.shape, [rows, 1, width], "a buffer of the wrong shape");
    }

    /// Whether one stride, a head's, leads from each row to the next.
    pub(crate) fn is_flat(&self) -> bool {
        self.shape[0] == 1 || self.strides[0] == self.shape[1] * self.strides[1]
    }

    pub(crate) fn assert_like(&self, dtype: ElemType, shape: [usize; 3]) {
        assert_eq!(
            (self.dtype, self.shape),
            (dtype, shape),
            "a buffer of the wrong dtype or shape"
        );
    }

    /// The elements in the buffer.
    pub(crate) fn elements(&self) -> usize {
        self.handle.size_in_used() as usize / self.dtype.size()
    }

    fn holds(&self, width: usize) -> bool {
        let [tokens, heads, _] = self.shape;
        let last_row = self.start + (tokens - 1) * self.strides[0] + (heads - 1) * self.strides[1];
        last_row + width <= self.elements()
    }

    fn checked(self) -> Self {
        let fits = !self.shape.contains(&0) && self.holds(self.width());
        assert!(fits, "{self:?} overruns its buffer");
        self
    }
}

pub(crate) fn whole_buffer(handle: &Handle, element_size: usize) -> BufferArg {
    let elements = handle.size_in_used() as usize / element_size;
    // SAFETY: the length is the handle's own.
    unsafe { BufferArg::from_raw_parts(handle.clone(), elements) }
}

/// Makes the arguments of one launch. They must come first in it, in the order they are made.
///
/// A buffer that is bound twice becomes an alias, which is how an op writes in place.
pub(crate) struct Binder {
    pub vector: usize,
    pub addresses: AddressType,
    bound: Vec<Handle>,
}

impl Binder {
    /// Picks the widest vector that fits every tensor and divides `also`, and an index type that
    /// also reaches `reach`. The first tensor's dtype sets the widest.
    pub fn new<'a>(
        hardware: &Hardware,
        tensors: impl IntoIterator<Item = &'a TensorView>,
        also: usize,
        reach: usize,
    ) -> Result<Self, Refusal> {
        let mut tensors = tensors.into_iter().peekable();
        let widest = VECTOR_BYTES / tensors.peek().map_or(VECTOR_BYTES, |first| first.dtype.size());
        let (mut multiples, mut largest) = (widest | also, reach);
        for tensor in tensors {
            let offset = tensor.handle.offset_start.unwrap_or(0) as usize / tensor.dtype.size();
            multiples |=
                offset | tensor.start | tensor.strides[0] | tensor.strides[1] | tensor.shape[2];
            largest = largest.max(tensor.elements()).max(tensor.shape.iter().product());
        }
        let vector = hardware.max_vector.min(1 << multiples.trailing_zeros());
        Ok(Self { vector, addresses: hardware.addresses(largest)?, bound: Vec::new() })
    }

    /// For a second launch on the same tensors.
    pub fn again(&self) -> Self {
        Self { bound: Vec::new(), ..*self }
    }

    pub fn bind<F: Float, N: Size>(&mut self, tensor: &TensorView) -> StridedLaunch<F, N> {
        self.bind_as(tensor, self.vector)
    }

    /// In vectors of a width that divides [`vector`](Self::vector).
    pub fn bind_as<F: Float, N: Size>(
        &mut self,
        tensor: &TensorView,
        vector: usize,
    ) -> StridedLaunch<F, N> {
        let identity = |handle: &Handle| {
            (handle.memory.descriptor().id, handle.offset_start, handle.offset_end)
        };
        let buffer =
            match self.bound.iter().position(|bound| identity(bound) == identity(&tensor.handle)) {
                Some(position) => BufferArg::alias(position, tensor.elements()),
                None => {
                    self.bound.push(tensor.handle.clone());
                    whole_buffer(&tensor.handle, tensor.dtype.size())
                }
            };
        let [start, token_stride, head_stride] =
            [tensor.start, tensor.strides[0], tensor.strides[1]].map(|len| len / vector);
        StridedLaunch::new(buffer, start, token_stride, head_stride)
    }
}

/// A [`TensorView`] in a kernel. Its offsets and strides count vectors.
#[derive(CubeLaunch, CubeType)]
pub(crate) struct Strided<F: Float, N: Size> {
    pub data: Box<[Vector<F, N>]>,
    start: usize,
    token_stride: usize,
    head_stride: usize,
}

/// The coordinates of a row: one head of one token.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct RowCoord {
    pub token: usize,
    pub head: usize,
}

#[cube]
impl RowCoord {
    pub fn from_row(row: usize, heads: usize) -> RowCoord {
        RowCoord { token: row / heads, head: row % heads }
    }
}

#[cube]
impl<F: Float, N: Size> Strided<F, N> {
    pub fn index(&self, coord: RowCoord, vector: usize) -> usize {
        self.start + coord.token * self.token_stride + coord.head * self.head_stride + vector
    }

    pub fn load(&self, coord: RowCoord, vector: usize) -> Vector<f32, N> {
        to_f32::<F, N>(self.data[self.index(coord, vector)])
    }

    /// For a weight, which has one row.
    pub fn load_column(&self, vector: usize) -> Vector<f32, N> {
        to_f32::<F, N>(self.data[vector])
    }

    pub fn store(&mut self, coord: RowCoord, vector: usize, values: Vector<f32, N>) {
        let index = self.index(coord, vector);
        self.data[index] = narrow::<F, N>(values);
    }
}
