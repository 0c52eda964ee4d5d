//! A model's files, in a folder or on the Hugging Face Hub.

#[cfg(feature = "hub")]
mod hub;

use crate::error::{Error, ensure};
use burn_fused_ops::Checkpoint;
use serde::de::{DeserializeOwned, IgnoredAny};
use std::path::{Path, PathBuf};

/// A model's folder. With the `hub` feature it may be on the Hugging Face Hub, and each file is then
/// downloaded when it is first needed.
#[derive(Debug)]
pub struct ModelFiles {
    name: String,
    source: Source,
}

#[derive(Debug)]
enum Source {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(hub::Repository),
}

impl ModelFiles {
    /// `name` is a folder, or else an id such as `Qwen/Qwen3-8B`.
    ///
    /// # Errors
    /// If it is neither, or is an id and the build lacks the `hub` feature.
    pub fn open(name: impl AsRef<Path>) -> Result<Self, Error> {
        let (path, name) = (name.as_ref(), name.as_ref().display().to_string());
        if path.is_dir() {
            return Ok(Self { name, source: Source::Folder(path.to_owned()) });
        }
        let is_word = |part: &str| part.starts_with(|letter: char| letter.is_ascii_alphanumeric());
        let is_id = name.split('/').count() == 2 && name.split('/').all(is_word);
        ensure!(
            is_id,
            File,
            "the model {name:?} is neither a folder nor a Hugging Face id such as owner/name"
        );
        #[cfg(feature = "hub")]
        return Ok(Self { source: Source::Hub(hub::Repository::open(&name)?), name });
        #[cfg(not(feature = "hub"))]
        Err(Error::File(format!(
            "this build cannot download {name}: add `--features hub`, or name a folder"
        )))
    }

    /// The path of `file`, if the model has one.
    ///
    /// # Errors
    /// If a download fails.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>, Error> {
        match &self.source {
            Source::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.exists())),
            #[cfg(feature = "hub")]
            Source::Hub(repository) => repository.find(file),
        }
    }

    /// The model's tensors.
    ///
    /// # Errors
    /// If they are missing or malformed, or have an adapter beside them.
    pub fn checkpoint(&self) -> Result<Checkpoint, Error> {
        let adapter = "adapter_config.json";
        ensure!(
            self.find(adapter)?.is_none(),
            Config,
            "the model has an {adapter}, and adapters are not supported"
        );
        if let Some(whole) = self.find("model.safetensors")? {
            return Ok(Checkpoint::open(whole)?);
        }
        let index = self.find("model.safetensors.index.json")?;
        let index =
            index.ok_or_else(|| self.missing("model.safetensors, and no index of shards"))?;
        Checkpoint::shards(&index)?.iter().try_for_each(|shard| self.require(shard).map(drop))?;
        Ok(Checkpoint::open(index)?)
    }

    pub(crate) fn require(&self, file: &str) -> Result<PathBuf, Error> {
        self.find(file)?.ok_or_else(|| self.missing(file))
    }

    fn missing(&self, file: &str) -> Error {
        let hint = match &self.source {
            #[cfg(feature = "hub")]
            Source::Hub(repository) if repository.is_offline => {
                " in the local cache, and HF_HUB_OFFLINE is set"
            }
            _ => "",
        };
        Error::File(format!("the model {} has no {file}{hint}", self.name))
    }
}

/// Without any byte-order mark.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let unreadable = |error| Error::File(format!("cannot read {}: {error}", path.display()));
    let bytes = std::fs::read(path).map_err(unreadable)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, File, "{} is not UTF-8 text", path.display());
    Ok(text.into_owned())
}

/// As JSON5, which has the `Infinity` and `NaN` that Python writes.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let text = read_text(path)?;
    // The second pass names a key of the wrong type, but would not see text after the end.
    json5::from_str::<IgnoredAny>(&text).map_err(|error| malformed(path, error))?;
    serde_path_to_error::deserialize(&mut json5::Deserializer::from_str(&text))
        .map_err(|error| malformed(path, error))
}

pub fn malformed(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::File(format!("{} is malformed: {cause}", path.display()))
}
