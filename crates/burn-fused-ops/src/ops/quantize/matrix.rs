//! FP8 on the host: its codes, its scales, and its layout on a device.

use crate::support::error::{Error, require};
use cubecl::e4m3;
use fused_ops_kernels::{
    common::blocks::{BLOCK, CHUNK, Layout},
    gemm::{MAX_INPUTS, MAX_ROWS},
    quantize::SMALLEST_SCALE,
};
use rayon::prelude::*;

const LARGEST: f32 = 448.0;

/// A matrix in FP8, row after row.
#[derive(Debug, Clone)]
pub struct Matrix {
    pub shape: [usize; 2],
    pub codes: Vec<u8>,
    /// `[rows / height, blocks]`, both rounded up.
    pub scales: Vec<f32>,
    /// The rows that share a scale.
    pub height: usize,
}

impl Matrix {
    /// Each scale is its block's largest finite magnitude over 448.
    pub fn quantize(values: &[f32], shape @ [_, width]: [usize; 2], height: usize) -> Self {
        let (mut codes, mut scales) = (Vec::with_capacity(values.len()), Vec::new());
        for band in values.chunks((height * width).max(1)) {
            let first = scales.len();
            scales.resize(first + width.div_ceil(BLOCK), SMALLEST_SCALE);
            let groups = || band.chunks(width).flat_map(|row| (first..).zip(row.chunks(BLOCK)));
            for (index, group) in groups() {
                let finite = group.iter().map(|value| value.abs()).filter(|size| size.is_finite());
                scales[index] = scales[index].max(finite.fold(0.0, f32::max) / LARGEST);
            }
            for (index, group) in groups() {
                codes.extend(
                    group.iter().map(|value| e4m3::from_f32(value / scales[index]).to_bits()),
                );
            }
        }
        Self { shape, codes, scales, height }
    }

    /// The scales that a matrix of this shape has, down and across.
    pub fn scale_shape([rows, width]: [usize; 2], height: usize) -> [usize; 2] {
        [rows.div_ceil(height), width.div_ceil(BLOCK)]
    }

    fn rows(&self) -> impl Iterator<Item = &[u8]> {
        let [rows, width] = self.shape;
        (0..rows).map(move |row| &self.codes[row * width..][..width])
    }

    /// Where each row's scales are here, and in `layout`. This matrix starts at the row `first` there.
    fn scale_places(
        &self,
        layout: Layout,
        first: usize,
    ) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (height, blocks) = (self.height, self.shape[1].div_ceil(BLOCK));
        (0..self.shape[0]).flat_map(move |row| {
            (0..blocks).map(move |block| {
                (row / height * blocks + block, layout.scale_index(first + row, block))
            })
        })
    }
}

/// A matrix in FP8, as a device holds it.
pub struct Packed {
    pub words: Vec<i32>,
    pub scales: Vec<f32>,
}

impl Packed {
    /// `parts` stacked, each starting at a row that starts a scale of `layout`.
    pub fn new<'a>(parts: impl IntoIterator<Item = &'a Matrix>, layout: Layout) -> Self {
        let (parts, mut words) = (Vec::from_iter(parts), vec![0; layout.codes() / 4]);
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        let blocks = bytes.par_chunks_mut((layout.rows * BLOCK).max(1));
        blocks.enumerate().for_each(|(block, stored)| {
            for (row, codes) in parts.iter().flat_map(|part| part.rows()).enumerate() {
                let chunks = codes[block * BLOCK..].chunks(CHUNK);
                for (column, chunk) in (0..BLOCK).step_by(CHUNK).zip(chunks) {
                    stored[layout.code_index(row, column)..][..chunk.len()].copy_from_slice(chunk);
                }
            }
        });
        let (mut scales, mut first) = (vec![0.0; layout.scales()], 0);
        for part in parts {
            part.scale_places(layout, first).for_each(|(from, to)| scales[to] = part.scales[from]);
            first += part.shape[0];
        }
        Self { words, scales }
    }

    /// The activations of `shape` that this holds.
    pub fn unpack(&self, shape @ [rows, width]: [usize; 2]) -> Matrix {
        let (layout, bytes) = (Layout::activations(shape), bytemuck::cast_slice(&self.words));
        let mut matrix = Matrix { shape, codes: Vec::new(), scales: Vec::new(), height: 1 };
        let mut codes = Vec::with_capacity(rows * width);
        for row in 0..rows {
            for column in (0..width).step_by(CHUNK) {
                let from = layout.code_index(row, column);
                codes.extend_from_slice(&bytes[from..][..CHUNK.min(width - column)]);
            }
        }
        matrix.scales = matrix.scale_places(layout, 0).map(|(_, from)| self.scales[from]).collect();
        Matrix { codes, ..matrix }
    }
}

pub fn require_shape([rows, width]: [usize; 2]) -> Result<(), Error> {
    require(rows <= MAX_ROWS, "shape", format_args!("at most {MAX_ROWS} rows"), rows)?;
    require(width <= MAX_INPUTS, "shape", format_args!("at most {MAX_INPUTS} columns"), width)
}

/// Codes and scales from outside, with a scale for each `height` rows of a block.
pub fn checked_matrix(
    shape @ [rows, width]: [usize; 2],
    codes: Vec<u8>,
    scales: Vec<f32>,
    height: usize,
) -> Result<Matrix, Error> {
    require_shape(shape)?;
    require(codes.len() == rows * width, "codes", format_args!("{rows} × {width}"), codes.len())?;
    let [down, across] = Matrix::scale_shape(shape, height);
    require(
        scales.len() == down * across,
        "scales",
        format_args!("{down} × {across}"),
        scales.len(),
    )?;
    scales
        .iter()
        .try_for_each(|scale| require(scale.is_finite(), "scales", "finite numbers", scale))?;
    Ok(Matrix { shape, codes, scales, height })
}
