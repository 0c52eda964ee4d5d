//! A GEMM's operands on the host, and the check of a result against them.

use crate::tensors::format_of;
use anyhow::{Result, ensure};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_fused_ops::{Fp8Activations, Fp8Weights, Plan, nn::Fp8Linear};
use fused_ops_reference::gemm::{Operand, Precision, element};

/// The tokens of a large result that are checked, and as many outputs of each.
const SAMPLED: usize = 24;

/// Weights, and a bias.
pub fn layer(weights: &Operand, bias: Option<&[f32]>, device: &Device) -> Result<Fp8Linear> {
    let mut weights =
        Fp8Weights::from_codes(weights.shape, weights.codes.clone(), weights.scales.clone())?;
    if let Some(bias) = bias {
        weights = weights.with_bias(bias.to_vec())?;
    }
    Ok(Fp8Linear::new(&[weights], device)?)
}

/// Activations.
pub fn input(tokens: &Operand, device: &Device) -> Result<Fp8Activations<2>> {
    Ok(Fp8Activations::from_codes(
        tokens.shape,
        tokens.codes.clone(),
        tokens.scales.clone(),
        device,
    )?)
}

/// What a listed plan keeps of a block's sum.
pub fn precision_of(plan: Plan) -> Precision {
    match plan.to_string() {
        name if name.starts_with("hopper") => Precision::Hopper,
        name if name.contains(" mma=fp8") => Precision::Ada,
        _ => Precision::Full,
    }
}

/// Some elements of a product, by the reference.
pub struct Samples {
    tokens: Vec<usize>,
    outputs: Vec<usize>,
    /// For each precision.
    want: [Vec<fused_ops_reference::Expected>; 3],
}

impl Samples {
    /// Every element if there are at most `most`, and otherwise a grid that has the edges.
    pub fn new(operands: [&Operand; 2], bias: Option<&[f32]>, most: usize) -> Self {
        let lengths = operands.map(|operand| operand.shape[0]);
        let [tokens, outputs] = lengths.map(|len| -> Vec<usize> {
            if lengths[0] * lengths[1] <= most || len <= SAMPLED {
                return (0..len).collect();
            }
            (0..SAMPLED).map(|step| step * (len - 1) / (SAMPLED - 1)).collect()
        });
        let want = Precision::ALL.map(|precision| {
            let places =
                tokens.iter().flat_map(|&token| outputs.iter().map(move |&output| [token, output]));
            places
                .map(|place| {
                    element(operands, place, bias.map_or(0.0, |bias| bias[place[1]]), precision)
                })
                .collect()
        });
        Self { tokens, outputs, want }
    }

    /// Compares those of `output`.
    pub fn check(&self, output: Tensor<2>, precision: Precision) -> Result<()> {
        let (format, device) = (format_of(output.dtype()), output.device());
        let mut picked = output;
        for (axis, picks) in [&self.tokens, &self.outputs].into_iter().enumerate() {
            if picks.len() < picked.dims()[axis] {
                let picks: Vec<i32> = picks.iter().map(|&pick| pick as i32).collect();
                let picks = TensorData::new(picks, [SAMPLED]);
                picked = picked.select(axis, Tensor::from_data(picks, (&device, DType::I32)));
            }
        }
        let (got, want) = (picked.try_into_vec_as::<f32>()?, &self.want[precision as usize]);
        ensure!(got.len() == want.len(), "{} elements, not {}", got.len(), want.len());
        for (index, (got, want)) in got.into_iter().zip(want).enumerate() {
            let (token, output) =
                (self.tokens[index / self.outputs.len()], self.outputs[index % self.outputs.len()]);
            ensure!(
                want.admits(got, format),
                "token {token}, output {output} is {got:e}, not {want:?}"
            );
        }
        Ok(())
    }
}
