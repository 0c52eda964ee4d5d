//! The matrix cores, for tiles of 16 by 16. The layouts are those of "Input layout" and "Output layout"
//! in the MI300 guide, and of "Matrix Element Storage in VGPRs" in the RDNA 4 guide.

use super::{Chip, Decoded, Site};
use crate::{
    disassembly::Statement,
    operand::Operand,
    wave::{Lanes, Wave},
};
use anyhow::ensure;
use half::f16;
use std::{array::from_fn, sync::LazyLock};

const SIDE: usize = 16;

#[derive(Clone, Copy)]
enum Format {
    F16,
    Bf16,
    /// OCP's e4m3.
    Fp8,
    /// CDNA 3's e4m3.
    Fnuz,
}

/// How A's rows, or B's columns, lie in registers.
#[derive(Clone, Copy)]
struct Input {
    format: Format,
    depth: usize,
    /// The adjacent values of `k` that a lane has. The next run is in the lane 16 further on.
    run: usize,
}

pub fn decode(statement: &mut Statement<'_>, site: Site<'_>) -> Decoded {
    let (format, depth, run) = match (statement.mnemonic, site.chip) {
        ("v_mfma_f32_16x16x16_f16", Chip::Cdna3 | Chip::Cdna4) => (Format::F16, 16, 4),
        ("v_mfma_f32_16x16x16_bf16", Chip::Cdna3 | Chip::Cdna4) => (Format::Bf16, 16, 4),
        ("v_mfma_f32_16x16x32_fp8_fp8", Chip::Cdna3) => (Format::Fnuz, 32, 8),
        ("v_mfma_f32_16x16x32_fp8_fp8", Chip::Cdna4) => (Format::Fp8, 32, 8),
        ("v_wmma_f32_16x16x16_f16", Chip::Rdna4) => (Format::F16, 16, 4),
        ("v_wmma_f32_16x16x16_bf16", Chip::Rdna4) => (Format::Bf16, 16, 4),
        ("v_wmma_f32_16x16x16_fp8_fp8", Chip::Rdna4) => (Format::Fp8, 16, 8),
        _ => return Ok(None),
    };
    let (input, [destination, left, right, addend]) =
        (Input { format, depth, run }, statement.operands()?);
    // A lane has this many adjacent rows of one column of the result.
    let height = SIDE * SIDE / site.chip.lanes();
    Ok(Some(Box::new(move |wave, _| {
        ensure!(
            wave.exec().count_ones() as usize == wave.lanes,
            "a matrix instruction needs every lane"
        );
        let (rows, columns) = (input.read(wave, left), input.read(wave, right));
        for register in 0..height {
            let mut sums: Lanes<f32> = wave.read(&addend.part(register));
            for (group, sums) in sums[..wave.lanes].chunks_mut(SIDE).enumerate() {
                // The guides do not say in which order or width it sums.
                for (rows, columns) in rows.iter().zip(&columns) {
                    let left = rows[group * height + register];
                    sums.iter_mut().zip(columns).for_each(|(sum, right)| *sum += left * right);
                }
            }
            wave.write(&destination.part(register), &sums);
        }
        Ok(())
    })))
}

impl Input {
    /// As `[k][line]`.
    fn read(self, wave: &Wave, operand: Operand) -> Vec<[f32; SIDE]> {
        static FP8: LazyLock<[f32; 256]> = LazyLock::new(|| from_fn(|code| fp8(code as u8)));
        static FNUZ: LazyLock<[f32; 256]> = LazyLock::new(|| from_fn(|code| fnuz(code as u8)));
        let (groups, bits) = (
            wave.lanes / SIDE,
            if matches!(self.format, Format::F16 | Format::Bf16) { 16 } else { 8 },
        );
        let registers: Vec<Lanes<u32>> = (0..self.depth / groups * bits / 32)
            .map(|register| wave.read(&operand.part(register)))
            .collect();
        let step = |k: usize| {
            let (group, item) =
                (k / self.run % groups, k / (self.run * groups) * self.run + k % self.run);
            let words = &registers[item * bits / 32][group * SIDE..];
            let code = |line: usize| words[line] >> (item * bits % 32);
            match self.format {
                Format::F16 => from_fn(|line| f16::from_bits(code(line) as u16).to_f32()),
                Format::Bf16 => from_fn(|line| f32::from_bits(code(line) << 16)),
                Format::Fp8 => from_fn(|line| FP8[code(line) as usize % 256]),
                Format::Fnuz => from_fn(|line| FNUZ[code(line) as usize % 256]),
            }
        };
        (0..self.depth).map(step).collect()
    }
}

fn fp8(code: u8) -> f32 {
    if code & 0x7F == 0x7F { f32::NAN } else { e4m3(code, 7) }
}

fn fnuz(code: u8) -> f32 {
    if code == 0x80 { f32::NAN } else { e4m3(code, 8) }
}

fn e4m3(code: u8, bias: i32) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = (fraction + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - bias);
    if code < 0x80 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From "Small Float Data Formats" in the MI300 guide, and OCP's specification.
    #[test]
    fn each_fp8_has_its_documented_extremes() {
        assert_eq!([0x01, 0x08, 0x7F, 0xFF].map(fnuz), [1.0 / 1024.0, 1.0 / 128.0, 240.0, -240.0]);
        assert_eq!([0x01, 0x08, 0x7E, 0x80].map(fp8), [1.0 / 512.0, 1.0 / 64.0, 448.0, 0.0]);
        assert!([fnuz(0x80), fp8(0x7F), fp8(0xFF)].into_iter().all(f32::is_nan));
    }
}
