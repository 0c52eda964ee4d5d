//! Reads and writes the cache file. A write replaces the whole file at once, so readers need no lock.

use super::format::{Contents, Entry, VERSION};
use serde_json::Value;
use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::Path,
};

/// Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error("does not exist")]
    Missing,
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("is damaged: {0}")]
    Damaged(String),
    #[error("has format version {0}, and is left alone, as this release knows only {VERSION}")]
    Newer(u64),
    #[error("cannot be written: {0}")]
    Unwritable(#[from] io::Error),
}

pub fn read(path: &Path) -> Result<Option<Contents>, Flaw> {
    // A device or a pipe must be neither waited on nor replaced.
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(Flaw::Unreadable(io::Error::other("it is not a regular file")));
    }
    let text = match crate::json::text(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.map_err(Flaw::Unreadable)?,
    };
    let damaged = |error: serde_json::Error| Flaw::Damaged(error.to_string());
    let json: Value = serde_json::from_str(&text).map_err(damaged)?;
    match json["version"].as_u64() {
        // From the text again, so that an error names its line.
        Some(VERSION) => serde_json::from_str(&text).map_err(damaged),
        Some(newer) if newer > VERSION => Err(Flaw::Newer(newer)),
        _ => Err(Flaw::Damaged(format!("its version is {}", json["version"]))),
    }
}

/// Merges `entries` into the file as it is now. With `heals`, a damaged file is set aside first.
pub fn add(path: &Path, entries: Vec<Entry>, heals: bool) -> Result<(), Flaw> {
    // Through any link, so that it stays one, and every name of the file shares a lock.
    let path = &fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let current = || match read(path) {
        Err(Flaw::Damaged(_)) if heals => Ok(None),
        found => found,
    };
    // Before the lock too, so that nothing is made beside a file that cannot be used.
    current()?;
    let permissions = fs::metadata(path).ok().map(|found| found.permissions());
    if permissions.as_ref().is_some_and(fs::Permissions::readonly) {
        return Err(io::Error::other("it is read-only").into());
    }
    path.parent().map(fs::create_dir_all).transpose()?;

    // The system frees the lock of a writer that is killed, and the next one overwrites its draft.
    let lock = File::options().create(true).append(true).open(path.with_added_extension("lock"))?;
    lock.lock()?;
    let contents = current()?;
    if contents.is_none() && path.exists() {
        fs::copy(path, path.with_added_extension("damaged"))?;
    }
    let text = serde_json::to_string_pretty(&contents.unwrap_or_default().merged(entries));
    let mut draft = File::create(path.with_added_extension("draft"))?;
    draft.write_all((text.map_err(io::Error::from)? + "\n").as_bytes())?;
    permissions.map(|permissions| draft.set_permissions(permissions)).transpose()?;
    draft.sync_all()?;
    Ok(fs::rename(path.with_added_extension("draft"), path)?)
}
