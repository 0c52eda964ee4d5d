//! A matrix as a GEMM reads it: in blocks of 128 bytes a row.

use super::{
    groups::NONE,
    tiling::{Origin, Tiling},
};
use crate::common::{
    Half, TensorView,
    assembly::{global_address, has_ptx},
    blocks::{Blocks, CHUNK, CHUNKS, SCALE_ROWS, chunk_index},
    dependent_launch::prefetch,
    hopper::wgmma::Operands,
    widen::{floats, floats_of_halves},
};
use cubecl::prelude::*;

/// Of each cube's weights. Together they keep an H200's memory busy for 1.5 µs. Any more would hold up the loads
/// of the short kernel that is running.
const PREFETCHED_BYTES: usize = 48 << 10;

/// Sixteen bytes of a row.
pub type Chunk = Vector<u32, Const<4>>;

/// What both operands of a GEMM hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Format {
    /// Codes with scales, in [`Blocks`].
    Fp8,
    /// Plain rows, as is the next.
    Halves(Half),
    /// f32.
    Singles,
}

impl Format {
    /// Of plain rows.
    pub fn of(dtype: ElemType) -> Self {
        Half::of(dtype).map_or(Self::Singles, Self::Halves)
    }

    /// The bytes of a value.
    pub fn size(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Halves(_) => 2,
            Self::Singles => 4,
        }
    }

    pub(super) fn is_scaled(self) -> bool {
        self == Self::Fp8
    }

    /// For `wgmma`.
    pub(super) fn operands(self) -> Operands {
        match self {
            Self::Fp8 => Operands::Fp8,
            Self::Halves(half) => Operands::Halves(half),
            Self::Singles => unreachable!("no plan for Hopper takes f32"),
        }
    }

    /// The values in a word.
    pub(super) fn per_word(self) -> usize {
        size_of::<u32>() / self.size()
    }
}

/// Rows past the last repeat it, so a tile may overhang.
#[derive(CubeLaunch, CubeType)]
pub struct Operand {
    pub codes: Box<[Chunk]>,
    pub scales: Box<[f32]>,
    pub rows: usize,
    /// From one block's scales to the next's, or from one plain row to the next in chunks.
    pub pitch: usize,
    /// In a plain row.
    pub chunks: usize,
    #[cube(comptime)]
    pub format: Format,
    /// Whether a plain row ends within a block.
    #[cube(comptime)]
    is_ragged: bool,
}

impl Operand {
    pub fn scaled(blocks: &Blocks) -> OperandLaunch {
        let ((codes, scales), layout) = (blocks.buffers(), blocks.layout);
        OperandLaunch::new(codes, scales, layout.rows, layout.scale_pitch(), 0, Format::Fp8, false)
    }

    /// The rows are whole aligned chunks. Its scales are never read.
    pub fn plain(matrix: &TensorView) -> OperandLaunch {
        let format = Format::of(matrix.dtype);
        let [pitch, chunks] =
            [matrix.row_stride(), matrix.width()].map(|len| len * format.size() / CHUNK);
        let (words, is_ragged) = (|| matrix.word_buffer(), !chunks.is_multiple_of(CHUNKS));
        OperandLaunch::new(words(), words(), matrix.rows(), pitch, chunks, format, is_ragged)
    }
}

#[cube]
impl Operand {
    pub fn chunk(&self, block: usize, row: usize, chunk: usize) -> Chunk {
        let (row, column) = (min(row, self.rows - 1), block * CHUNKS + chunk);
        if comptime![self.format.is_scaled()] {
            self.codes[chunk_index(self.rows, block, row, chunk)]
        } else if comptime![self.is_ragged] {
            let loaded = self.codes[row * self.pitch + min(column, self.chunks - 1)];
            select(column < self.chunks, loaded, Chunk::new(0u32))
        } else {
            self.codes[row * self.pitch + column]
        }
    }

    /// The first [`Format::per_word`] elements are the values of `word`.
    pub fn values(&self, word: u32) -> Vector<f32, Const<4>> {
        match comptime![self.format] {
            Format::Fp8 => floats(word),
            Format::Halves(half) => floats_of_halves(word, half),
            Format::Singles => Vector::new(f32::reinterpret(word)),
        }
    }

    pub fn token_scale(&self, block: usize, token: usize) -> f32 {
        self.scale(block, min(token, self.rows - 1))
    }

    pub fn output_scale(&self, block: usize, output: usize) -> f32 {
        self.scale(block, min(output, self.rows - 1) / SCALE_ROWS)
    }

    fn scale(&self, block: usize, index: usize) -> f32 {
        if comptime![self.format.is_scaled()] {
            self.scales[block * self.pitch + index]
        } else {
            1.0f32.runtime()
        }
    }

    /// Asks for the start of the weights of a tile of `width`, which keeps memory busy while an earlier kernel
    /// ends. The cube's units share the work.
    pub fn prefetch(&self, origin: Origin, #[comptime] width: usize, tiling: &Tiling) {
        if has_ptx(90u32) {
            #[comptime]
            match &tiling.grouping {
                ComptimeOption::Some(grouping) => {
                    // Experts gate in their first GEMM, whose tiles are still being sorted.
                    if comptime![!tiling.is_gated] {
                        let height = comptime![tiling.tokens];
                        let group = grouping.likely_group(origin.token / height, height);
                        if group != NONE {
                            let first = group as usize * grouping.weight_rows + origin.output;
                            self.prefetch_rows(first, width, tiling);
                        }
                    }
                }
                ComptimeOption::None => {
                    if origin.token == 0 {
                        self.prefetch_rows(origin.output, width, tiling);
                    }
                }
            }
        }
    }

    fn prefetch_rows(&self, output: usize, #[comptime] width: usize, tiling: &Tiling) {
        let most = comptime![PREFETCHED_BYTES / (width * CHUNKS * CHUNK)];
        let (base, unit) = (global_address(&self.codes), UNIT_POS as usize);
        let ahead = min(tiling.blocks, most.runtime());
        if comptime![self.format.is_scaled()] {
            let (runs, block_bytes) = (comptime![1 + usize::from(tiling.is_gated)], CHUNKS * CHUNK);
            let first = tiling.weight_row(output, unit % runs * comptime![width / runs], width);
            let held = min(self.rows - min(first, self.rows), comptime![width / runs].runtime());
            if unit < ahead * runs && held > 0 {
                let start = (unit / runs * self.rows + first) as u64 * block_bytes as u64;
                prefetch(base + start, (held * block_bytes) as u32, tiling.weights_policy());
            }
        } else {
            let row = tiling.weight_row(output, unit, width);
            if unit < width && row < self.rows && ahead > 0 {
                let start = (row * self.pitch) as u64 * CHUNK as u64;
                let bytes = min(ahead * CHUNKS, self.chunks) * CHUNK;
                prefetch(base + start, bytes as u32, tiling.weights_policy());
            }
        }
    }
}
