//! A checkpoint's tensors, as the model's f32 or FP8 weights on a device.

use crate::files::{ModelFiles, read_json};
use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_fused_ops::{Checkpoint, Fp8Weights, nn::Fp8Linear};
use fused_ops_workspace::llama::{Linear, Weights};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

/// Downloads what is missing.
pub fn open(files: &ModelFiles) -> Result<Checkpoint> {
    if let Some(whole) = files.find("model.safetensors")? {
        return Ok(Checkpoint::open(whole)?);
    }
    let index =
        files.require("model.safetensors.index.json").context("there is no model.safetensors")?;
    let shards: BTreeSet<String> =
        read_json::<ShardIndex>(&index)?.weight_map.into_values().collect();
    shards.iter().try_for_each(|shard| files.require(shard).map(drop))?;
    Ok(Checkpoint::open(index)?)
}

pub struct StoredWeights<'a> {
    pub checkpoint: Checkpoint,
    pub device: &'a Device,
    /// Quantises the projections that are not FP8 already.
    pub fp8: bool,
}

impl Weights for StoredWeights<'_> {
    fn tensor<const D: usize>(&self, module: &str, shape: [usize; D]) -> Result<Tensor<D>> {
        let data = self.floats(module, shape)?.convert_dtype(DType::F32);
        Ok(Tensor::from_data(data, (self.device, DType::F32)))
    }

    fn projections(&self, parts: &[(String, usize)], inputs: usize) -> Result<Linear> {
        if !self.fp8 && !parts.iter().any(|(module, _)| self.is_fp8(module)) {
            let parts =
                parts.iter().map(|(module, outputs)| self.tensor(module, [*outputs, inputs]));
            return Ok(Linear::Float(Tensor::cat(parts.collect::<Result<_>>()?, 0)));
        }
        let parts =
            parts.iter().map(|(module, outputs)| self.quantized(module, [*outputs, inputs]));
        Ok(Linear::Fp8(Fp8Linear::new(&parts.collect::<Result<Vec<_>>>()?, self.device)?))
    }

    /// The head stays as the checkpoint has it, since its errors go straight into the logits.
    fn head(&self, shape: [usize; 2]) -> Result<Linear> {
        if !self.is_fp8("lm_head") {
            return self.tensor("lm_head", shape).map(Linear::Float);
        }
        self.projections(&[("lm_head".to_owned(), shape[0])], shape[1])
    }
}

impl StoredWeights<'_> {
    fn is_fp8(&self, module: &str) -> bool {
        self.checkpoint.is_fp8(&format!("{module}.weight"))
    }

    fn quantized(&self, module: &str, shape: [usize; 2]) -> Result<Fp8Weights> {
        if !self.is_fp8(module) {
            return Ok(Fp8Weights::quantize(&self.floats(module, shape)?)?);
        }
        let weights = Fp8Weights::load(&self.checkpoint, module)?;
        check_shape(module, &weights.dims(), &shape)?;
        Ok(weights)
    }

    fn floats<const D: usize>(&self, module: &str, shape: [usize; D]) -> Result<TensorData> {
        let data = self.checkpoint.floats(&format!("{module}.weight"))?;
        check_shape(module, data.shape(), &shape)?;
        Ok(data)
    }
}

fn check_shape(module: &str, found: &[usize], wanted: &[usize]) -> Result<()> {
    ensure!(
        found == wanted,
        "tensor `{module}.weight` has the shape {found:?}, where config.json implies {wanted:?}"
    );
    Ok(())
}
