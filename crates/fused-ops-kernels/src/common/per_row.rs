//! Buffers with a value for each row.

use super::{
    dependent_launch::{peek, prefetch_word},
    view::whole_buffer,
};
use cubecl::{prelude::*, server::Handle};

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

    /// As [`peek`].
    pub fn peek(&self, row: usize) -> u32 {
        peek::<T>(&self.values, row * self.stride)
    }

    /// As [`prefetch_word`], of `rows` rows.
    pub fn prefetch(&self, word: usize, rows: usize) {
        prefetch_word::<T>(&self.values, word, (rows - 1) * self.stride + 1);
    }
}

/// A buffer with a packed 32-bit word for each of `rows`.
///
/// # Panics
/// If it is too small. Unchecked launches rely on this.
pub(crate) fn word_per_row(handle: &Handle, rows: usize) -> BufferArg {
    assert!(rows * size_of::<u32>() <= handle.size_in_used() as usize, "no room for {rows} rows");
    whole_buffer(handle, size_of::<u32>())
}
