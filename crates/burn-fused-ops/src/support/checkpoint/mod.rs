//! Safetensors files, which Burn's own store refuses once they hold FP8.

mod shards;

use super::{
    device::client,
    error::{Error, require_buffer, require_dtype},
    fault::written,
    json,
};
use burn::tensor::{AllocationProperty, Bytes, DType, Device, Tensor, TensorData};
use safetensors::{Dtype, tensor::TensorInfo};
use serde_json::Value;
use shards::{Entry, Index, read_header, read_shards};
use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::atomic::Ordering,
};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The tensors of a Hugging Face checkpoint, in one safetensors file or several. Opening it reads only
/// the headers and any `config.json` beside them. The files stay open, so one that is later replaced
/// or removed still reads as it was. Each tensor is mapped while it is read, and its file must not be
/// cut short meanwhile.
///
/// ```
/// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/fp8");
/// let checkpoint = burn_fused_ops::Checkpoint::open(folder)?;
/// assert!(checkpoint.is_fp8("q.weight"));
/// assert_eq!(checkpoint.floats("q.bias")?.shape().dims(), [160]);
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    tensors: BTreeMap<String, Entry>,
    /// A flaw in it waits for a call that needs it.
    config: Result<Value, Error>,
}

impl Checkpoint {
    /// `path` is a safetensors file, an index of shards (`.json`), or a folder with
    /// `model.safetensors` or `model.safetensors.index.json`.
    ///
    /// # Errors
    /// If a file is missing, malformed or cut off.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            let found =
                [WHOLE, INDEX].map(|name| path.join(name)).into_iter().find(|file| file.exists());
            path = found.ok_or_else(|| {
                Error::Checkpoint(format!("{} has neither {WHOLE} nor {INDEX}", path.display()))
            })?;
        }
        let tensors = if path.extension().is_some_and(|ending| ending == "json") {
            read_shards(&path)?
        } else {
            read_header(&path)?.into_iter().collect()
        };
        let file = path.with_file_name("config.json");
        let config = match json::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Value::Null),
            other => other.map_err(|error| unreadable(&file, &error)),
        };
        Ok(Self { path, tensors, config })
    }

    /// The files that the index of shards at `path` names, relative to its folder.
    ///
    /// # Errors
    /// If it is missing or malformed.
    pub fn shards(path: impl AsRef<Path>) -> Result<BTreeSet<String>, Error> {
        Ok(Index::read(path.as_ref())?.weight_map.into_values().collect())
    }

    /// The tensors that nothing has read so far. Any that are left once a model is loaded show that
    /// the checkpoint is of a different model.
    pub fn unread(&self) -> impl Iterator<Item = &str> {
        let unread =
            self.tensors.iter().filter(|(_, entry)| !entry.was_read.load(Ordering::Relaxed));
        unread.map(|(name, _)| name.as_str())
    }

    /// Whether there is a tensor `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Whether the tensor `name` is there, in an 8-bit float format.
    pub fn is_fp8(&self, name: &str) -> bool {
        self.tensors.get(name).is_some_and(|entry| entry.info.dtype.to_string().starts_with("F8"))
    }

    /// Each tensor's name and shape, in the order of their names.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|(name, entry)| (name.as_str(), entry.info.shape.as_slice()))
    }

    /// The `config.json` beside the tensors, or null without one. Python's `Infinity` and `NaN` are null too.
    ///
    /// # Errors
    /// If it is malformed.
    pub fn config(&self) -> Result<&Value, Error> {
        self.config.as_ref().map_err(Error::clone)
    }

    /// The shape of the tensor `name`.
    ///
    /// # Errors
    /// If there is no such tensor. The error names the nearest.
    pub fn shape(&self, name: &str) -> Result<&[usize], Error> {
        Ok(&self.info(name)?.shape)
    }

    /// The dtype of a tensor of f64, f32, f16 or bf16.
    ///
    /// # Errors
    /// If there is no such tensor, or it has another dtype.
    pub fn dtype(&self, name: &str) -> Result<DType, Error> {
        match self.info(name)?.dtype {
            Dtype::F64 => Ok(DType::F64),
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            other => Err(flawed(name, format_args!("is {other}, not F32, F16, BF16 or F64"))),
        }
    }

    /// Reads a tensor of f64, f32, f16 or bf16.
    ///
    /// # Errors
    /// If there is no such tensor, it has another dtype, or its file cannot be read.
    pub fn floats(&self, name: &str) -> Result<TensorData, Error> {
        let (dtype, shape) = (self.dtype(name)?, self.shape(name)?.to_vec());
        Ok(TensorData::from_bytes_vec(self.bytes(name)?, shape, dtype))
    }

    /// Takes such a tensor to `device`, in `dtype`. Where that is the stored one, a GPU gets it straight
    /// from the mapped file.
    ///
    /// # Errors
    /// As [`floats`](Self::floats); and if it has not `D` dimensions, or the device lacks the dtype or the
    /// memory.
    ///
    /// ```
    /// # use burn::tensor::{DType, Device};
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/fp8");
    /// let checkpoint = burn_fused_ops::Checkpoint::open(folder)?;
    /// assert_eq!(checkpoint.tensor::<1>("q.bias", DType::F32, &Device::flex())?.dims(), [160]);
    /// # Ok::<(), burn_fused_ops::Error>(())
    /// ```
    pub fn tensor<const D: usize>(
        &self,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor<D>, Error> {
        let (stored, shape) = (self.dtype(name)?, self.shape(name)?);
        if shape.len() != D {
            return Err(flawed(name, format_args!("has the shape {shape:?}, not {D} dimensions")));
        }
        require_dtype(dtype, device)?;
        require_buffer(shape.iter().product(), dtype, device)?;
        // Flex would keep the mapping as its own memory.
        let data = if stored == dtype && client(device).is_some() {
            let mapped = bytes::Bytes::from_owner(self.entry(name)?.map(name)?);
            TensorData::from_bytes(
                Bytes::from_shared(mapped, AllocationProperty::Other),
                shape.to_vec(),
                dtype,
            )
        } else {
            self.floats(name)?.convert_dtype(dtype)
        };
        written(Tensor::from_data(data, (device, dtype)))
    }

    /// The tensors of `module`.
    pub(crate) fn names_in(&self, module: &str) -> impl Iterator<Item = &str> {
        // A slash is the character after a dot.
        self.tensors
            .range(format!("{module}.")..format!("{module}/"))
            .map(|(name, _)| name.as_str())
    }

    pub(crate) fn info(&self, name: &str) -> Result<&TensorInfo, Error> {
        Ok(&self.entry(name)?.info)
    }

    pub(crate) fn bytes(&self, name: &str) -> Result<Vec<u8>, Error> {
        Ok(self.entry(name)?.map(name)?.to_vec())
    }

    fn entry(&self, name: &str) -> Result<&Entry, Error> {
        self.tensors.get(name).ok_or_else(|| {
            // Those that sort beside it show what it may have been called.
            let before = self.tensors.range(..name.to_owned()).rev().take(2);
            let after = self.tensors.range(name.to_owned()..).take(2);
            let near: BTreeSet<&String> = before.chain(after).map(|(name, _)| name).collect();
            let path = self.path.display();
            Error::Checkpoint(format!("{path} has no tensor `{name}`; the nearest are {near:?}"))
        })
    }
}

pub(crate) fn flawed(tensor: &str, cause: std::fmt::Arguments<'_>) -> Error {
    Error::Checkpoint(format!("tensor `{tensor}` {cause}"))
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::Checkpoint(format!("cannot read {}: {error}", path.display()))
}
