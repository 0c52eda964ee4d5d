//! Float tensors: their files and their formats.

use anyhow::{Context, Result, bail};
use burn::tensor::{DType, TensorData};
use fused_ops_reference::bounds::Format;
use safetensors::{Dtype, SafeTensors};
use std::{collections::BTreeMap, path::Path};

/// The reference's name for a dtype.
pub fn format_of(dtype: DType) -> Format {
    match dtype {
        DType::F16 => Format::F16,
        DType::BF16 => Format::Bf16,
        _ => Format::F32,
    }
}

/// The tensors of one or more files, by name.
#[derive(Default)]
pub struct TensorFiles(BTreeMap<String, Stored>);

struct Stored {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl TensorFiles {
    /// Adds the tensors of the file at `path`.
    pub fn read(mut self, path: &Path) -> Result<Self> {
        let bytes =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let file = SafeTensors::deserialize(&bytes).map_err(|error| {
            anyhow::anyhow!("{} is not a whole safetensors file: {error}", path.display())
        })?;
        for (name, view) in file.iter() {
            let stored = Stored {
                dtype: view.dtype(),
                shape: view.shape().to_vec(),
                bytes: view.data().to_vec(),
            };
            self.0.insert(name.to_owned(), stored);
        }
        Ok(self)
    }

    /// Removes the float tensor `name`.
    pub fn take(&mut self, name: &str) -> Result<TensorData> {
        let Some(Stored { dtype, shape, bytes }) = self.0.remove(name) else {
            let some: Vec<&String> = self.0.keys().take(5).collect();
            bail!(
                "there is no tensor `{name}`; found {some:?}{}",
                if self.0.len() > 5 { " and more" } else { "" }
            );
        };
        let dtype = match dtype {
            Dtype::F64 => DType::F64,
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("tensor `{name}` is {other}, not F32, F16, BF16 or F64"),
        };
        Ok(TensorData::from_bytes_vec(bytes, shape, dtype))
    }
}
