//! A checkpoint's tensors, in one safetensors file or several.

use crate::files::{ModelFiles, read_json};
use anyhow::{Result, ensure};
use burn::tensor::{DType, Device, Tensor};
use fused_ops_workspace::tensors::TensorFiles;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};

const WHOLE: &str = "model.safetensors";

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

pub fn read(files: &ModelFiles) -> Result<TensorFiles> {
    let index = if files.find(WHOLE)?.is_some() {
        None
    } else {
        files.find("model.safetensors.index.json")?
    };
    let shards: BTreeSet<String> = match index {
        Some(index) => read_json::<ShardIndex>(&index)?.weight_map.into_values().collect(),
        None => [WHOLE.to_owned()].into(),
    };
    shards
        .iter()
        .try_fold(TensorFiles::default(), |tensors, shard| tensors.read(&files.require(shard)?))
}

pub struct Weights<'a> {
    pub tensors: TensorFiles,
    pub device: &'a Device,
}

impl Weights<'_> {
    /// Moves the weight of `module` to the device, in f32.
    pub fn take<const D: usize>(&mut self, module: &str, shape: [usize; D]) -> Result<Tensor<D>> {
        let name = format!("{module}.weight");
        let data = self.tensors.take(&name)?;
        let found = data.shape().to_vec();
        ensure!(
            found == shape,
            "tensor `{name}` has the shape {found:?}, where config.json implies {shape:?}"
        );
        Ok(Tensor::from_data(data.convert_dtype(DType::F32), (self.device, DType::F32)))
    }
}
