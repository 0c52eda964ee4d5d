//! JSON files, as people save them.

use serde::de::DeserializeOwned;
use std::{io, path::Path};

/// A byte-order mark is skipped. Malformed JSON is an error of the kind `InvalidData` or
/// `UnexpectedEof`.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    Ok(serde_json::from_str(&encoding_rs::UTF_8.decode(&std::fs::read(path)?).0)?)
}
