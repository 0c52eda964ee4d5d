//! The buffers that launches take, and their form inside a kernel.

use cubecl::{prelude::*, server::Handle};

/// A matrix on the device whose columns are adjacent.
#[derive(Debug, Clone)]
pub struct Rows {
    handle: Handle,
    pub(crate) dtype: ElemType,
    pub(crate) count: usize,
    pub(crate) width: usize,
    pub(crate) stride: usize,
}

impl Rows {
    /// `count` rows of `width` elements, each starting `stride` after the last.
    ///
    /// # Panics
    /// If the rows are empty or overrun the buffer. Unchecked launches rely on this.
    pub fn new(handle: Handle, dtype: ElemType, [count, width]: [usize; 2], stride: usize) -> Self {
        let stride = if count == 1 { 0 } else { stride };
        let rows = Self { handle, dtype, count, width, stride };
        assert!(count > 0 && width > 0 && rows.holds(width), "{rows:?} overrun their buffer");
        rows
    }

    /// The elements in the buffer.
    pub(crate) fn elements(&self) -> usize {
        self.handle.size_in_used() as usize / self.dtype.size()
    }

    /// Whether every row is whole aligned vectors. The last may reach into the row's padding.
    pub(crate) fn fits_vector(&self, vector: usize) -> bool {
        let start = self.handle.offset_start.unwrap_or(0) as usize / self.dtype.size();
        (start | self.stride).is_multiple_of(vector)
            && self.holds(self.width.next_multiple_of(vector))
    }

    pub(crate) fn buffer(&self) -> BufferArg {
        whole_buffer(&self.handle, self.dtype.size())
    }

    /// The buffer of an op's result: `output`, or else these rows, bound first in the launch.
    pub(crate) fn result_buffer(&self, output: Option<&Rows>) -> BufferArg {
        output.map_or_else(|| BufferArg::alias(0, self.elements()), Rows::buffer)
    }

    pub(crate) fn assert_shape(&self, shape: [usize; 2]) {
        assert_eq!([self.count, self.width], shape, "a buffer of the wrong shape");
    }

    fn holds(&self, width: usize) -> bool {
        (self.count - 1) * self.stride + width <= self.elements()
    }
}

/// A 32-bit value for each row, or one for all of them.
#[derive(Debug, Clone)]
pub struct PerRow {
    /// The values.
    pub handle: Handle,
    /// The elements between rows; 0 shares one value.
    pub stride: usize,
}

impl PerRow {
    pub(crate) fn arg<T: Numeric>(&self, rows: usize) -> RowValuesLaunch<T> {
        let bytes = ((rows - 1) * self.stride + 1) * size_of::<u32>();
        assert!(bytes as u64 <= self.handle.size_in_used(), "too few values for {rows} rows");
        RowValuesLaunch::new(whole_buffer(&self.handle, size_of::<u32>()), self.stride)
    }
}

#[derive(CubeLaunch, CubeType)]
pub(crate) struct RowValues<T: Numeric> {
    values: Box<[T]>,
    stride: usize,
}

#[cube]
impl<T: Numeric> RowValues<T> {
    pub fn at(&self, row: usize) -> T {
        self.values[row * self.stride]
    }
}

pub(crate) fn whole_buffer(handle: &Handle, element_size: usize) -> BufferArg {
    let elements = handle.size_in_used() as usize / element_size;
    // SAFETY: the length is the handle's own.
    unsafe { BufferArg::from_raw_parts(handle.clone(), elements) }
}
