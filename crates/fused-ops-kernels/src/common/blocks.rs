//! How an FP8 matrix lies in memory, for activations and weights alike.
//!
//! The codes (e4m3 bytes) are `[blocks, rows, 128]`, so any run of rows in one block is contiguous.
//! A row's 16-byte chunks have the 128-byte swizzle that Hopper's tensor cores read, and the last
//! block is padded with zeros. The scales are `[blocks, scale_pitch]`.

use super::view::whole_buffer;
use cubecl::{prelude::*, server::Handle};

/// The columns that share a scale.
pub const BLOCK: usize = 128;
/// The rows of weights that share a stored scale. A checkpoint's blocks have 128 rows, but this
/// lets projections be joined at any multiple of it.
pub const SCALE_ROWS: usize = 32;
/// The codes in a chunk.
pub const CHUNK: usize = 16;
pub(crate) const CHUNKS: usize = BLOCK / CHUNK;

/// The sizes of an FP8 matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    /// Tokens, or outputs.
    pub rows: usize,
    /// At least one, so that a matrix with no columns is one of zeros.
    pub blocks: usize,
    rows_per_scale: usize,
}

impl Layout {
    /// With a scale for each row of a block.
    pub fn activations([rows, width]: [usize; 2]) -> Self {
        Self { rows, blocks: width.div_ceil(BLOCK).max(1), rows_per_scale: 1 }
    }

    /// With a scale for each [`SCALE_ROWS`] rows of a block.
    pub fn weights(shape: [usize; 2]) -> Self {
        Self { rows_per_scale: SCALE_ROWS, ..Self::activations(shape) }
    }

    /// The bytes of codes.
    pub fn codes(&self) -> usize {
        self.blocks * self.rows * BLOCK
    }

    /// The f32 scales, with their padding.
    pub fn scales(&self) -> usize {
        self.blocks * self.scale_pitch()
    }

    /// The byte that holds a code.
    pub fn code_index(&self, row: usize, column: usize) -> usize {
        (column / BLOCK * self.rows + row) * BLOCK + ((column % BLOCK) ^ (row % CHUNKS * CHUNK))
    }

    /// Where a row's scale in a block is.
    pub fn scale_index(&self, row: usize, block: usize) -> usize {
        block * self.scale_pitch() + row / self.rows_per_scale
    }

    /// Whole 16-byte vectors, which is what an asynchronous copy moves.
    pub(crate) fn scale_pitch(&self) -> usize {
        self.rows.div_ceil(self.rows_per_scale).next_multiple_of(4)
    }
}

/// An FP8 matrix on the device.
#[derive(Debug, Clone)]
pub struct Blocks {
    codes: Handle,
    pub(crate) scales: Handle,
    pub(crate) layout: Layout,
}

impl Blocks {
    /// # Panics
    /// If the matrix has no rows, or overruns a buffer. Unchecked launches rely on this.
    pub fn new(codes: Handle, scales: Handle, layout: Layout) -> Self {
        let fits = layout.codes() as u64 <= codes.size_in_used()
            && (layout.scales() * size_of::<f32>()) as u64 <= scales.size_in_used();
        assert!(layout.rows > 0 && fits, "{layout:?} overruns its buffers");
        Self { codes, scales, layout }
    }

    /// The codes and the scales.
    pub(crate) fn buffers(&self) -> (BufferArg, BufferArg) {
        (whole_buffer(&self.codes, size_of::<u32>()), whole_buffer(&self.scales, size_of::<f32>()))
    }
}

/// [`Layout::code_index`] in a kernel, in chunks.
#[cube]
pub(crate) fn chunk_index(rows: usize, block: usize, row: usize, chunk: usize) -> usize {
    (block * rows + row) * CHUNKS + (chunk ^ (row % CHUNKS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_has_a_byte_of_its_own() {
        let layout = Layout::weights([37, 300]);
        let mut bytes: Vec<usize> =
            (0..37 * 384).map(|index| layout.code_index(index / 384, index % 384)).collect();
        bytes.sort_unstable();
        assert!(bytes.into_iter().eq(0..layout.codes()));
    }
}
