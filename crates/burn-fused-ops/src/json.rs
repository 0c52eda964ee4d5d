//! JSON files, as people save them.

use serde::de::DeserializeOwned;
use std::{io, path::Path};

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    Ok(serde_json::from_str(&text(path)?)?)
}

/// Without any byte-order mark.
pub(crate) fn text(path: &Path) -> io::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&std::fs::read(path)?).0.into_owned())
}
