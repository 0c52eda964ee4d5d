//! FP8 layers: quantised activations, and the GEMM on them.

mod activations;
#[cfg(feature = "kernels")]
mod cube;
#[cfg(feature = "flex")]
mod flex;
mod linear;
mod ops;
mod weights;

pub use activations::{
    Fp8Activations, add_rms_norm_fp8, quantize_fp8, rms_norm_fp8, silu_and_mul_fp8,
};
pub use linear::{Fp8Linear, GemmOptions};
pub use weights::Fp8Weights;

use crate::{Error, check::Op, error::require, host::fp8::Matrix};
use fused_ops_kernels::gemm::{MAX_INPUTS, MAX_ROWS};

const QUANTIZE: Op = Op("quantize_fp8");
const GEMM: Op = Op("Fp8Linear");

fn require_shape([rows, width]: [usize; 2]) -> Result<(), Error> {
    require(rows <= MAX_ROWS, "shape", format_args!("at most {MAX_ROWS} rows"), rows)?;
    require(width <= MAX_INPUTS, "shape", format_args!("at most {MAX_INPUTS} columns"), width)
}

/// Codes and scales from outside, with a scale for each `height` rows of a block.
fn checked_matrix(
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
