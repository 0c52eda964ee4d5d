//! The headers of safetensors files, and the index that names them.

use super::{flawed, unreadable};
use crate::support::{error::Error, json};
use memmap2::{Mmap, MmapOptions};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Debug)]
pub struct Entry {
    shard: Arc<Shard>,
    pub info: TensorInfo,
    pub was_read: AtomicBool,
}

#[derive(Debug)]
struct Shard {
    path: PathBuf,
    file: File,
    /// Of the file's tensors, which their offsets count from.
    start: u64,
}

#[derive(Deserialize)]
pub struct Index {
    pub weight_map: BTreeMap<String, String>,
}

impl Entry {
    /// The tensor's bytes, which the caller must not keep.
    pub fn map(&self, name: &str) -> Result<Mmap, Error> {
        let (Shard { path, file, start }, (first, end)) = (&*self.shard, self.info.data_offsets);
        self.was_read.store(true, Ordering::Relaxed);
        let map = || {
            if file.metadata()?.len() < start + end as u64 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let mut options = MmapOptions::new();
            options.offset(start + first as u64).len(end - first).populate();
            // SAFETY: the file holds the range, and nothing may cut it while a tensor is copied out, as
            // `Checkpoint` says.
            unsafe { options.map(file) }
        };
        map().map_err(|error: io::Error| {
            flawed(name, format_args!("cannot be read from {}: {error}", path.display()))
        })
    }
}

impl Index {
    pub fn read(path: &Path) -> Result<Self, Error> {
        json::read(path).map_err(|error| unreadable(path, &error))
    }
}

/// Where two shards hold a tensor, the index says which counts.
pub fn read_shards(index: &Path) -> Result<BTreeMap<String, Entry>, Error> {
    let Index { weight_map } = Index::read(index)?;
    let mut copies: BTreeMap<String, Vec<(&String, Entry)>> = BTreeMap::new();
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        for (name, entry) in read_header(&index.with_file_name(shard))? {
            copies.entry(name).or_default().push((shard, entry));
        }
    }
    let choose = |(name, mut copies): (String, Vec<(&String, Entry)>)| {
        if copies.len() > 1 {
            copies.retain(|(shard, _)| weight_map.get(&name) == Some(shard));
        }
        let cause = format_args!("is in several shards, and the index names none of them");
        let (_, entry) = copies.pop().ok_or_else(|| flawed(&name, cause))?;
        Ok((name, entry))
    };
    copies.into_iter().map(choose).collect()
}

/// The crate's own reader wants the whole file in memory, and names no tensor when it is cut off.
pub fn read_header(file: &Path) -> Result<Vec<(String, Entry)>, Error> {
    let broken = |cause: &dyn std::fmt::Display| {
        Error::Checkpoint(format!("{} is not a whole safetensors file: {cause}", file.display()))
    };
    let mut reader = File::open(file).map_err(|error| unreadable(file, &error))?;
    let size = reader.metadata().map_err(|error| unreadable(file, &error))?.len();
    let mut prefix = [0; size_of::<u64>()];
    reader.read_exact(&mut prefix).map_err(|_| broken(&"it has no header"))?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > MAX_HEADER_BYTES.min(size - prefix.len() as u64) {
        return Err(broken(&format!("its header claims {header_bytes} bytes of its {size}")));
    }
    let header = io::BufReader::new((&reader).take(header_bytes));
    let metadata: Metadata = serde_json::from_reader(header).map_err(|error| broken(&error))?;

    let start = prefix.len() as u64 + header_bytes;
    let shard = Arc::new(Shard { path: file.to_owned(), file: reader, start });
    let mut tensors: Vec<_> = metadata.tensors().into_iter().collect();
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let entry = |(name, info): (String, &TensorInfo)| {
        let end = start.saturating_add(info.data_offsets.1 as u64);
        if end > size {
            return Err(broken(&format!(
                "it is cut off at byte {size}, and tensor `{name}` ends at {end}"
            )));
        }
        Ok((name, Entry { shard: shard.clone(), info: info.clone(), was_read: false.into() }))
    };
    tensors.into_iter().map(entry).collect()
}
