//! Version 1 of the cache file. `docs/warm-up.md` describes it.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const VERSION: u64 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Contents {
    version: u64,
    pub entries: Vec<Entry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub id: Id,
    /// By the most rows that each serves.
    pub plans: BTreeMap<usize, String>,
}

/// Plain text, so that entries of other devices, ops and releases pass through unchanged.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    pub gpu: String,
    pub compiler: String,
    pub kernels: u32,
    pub op: String,
    pub widths: Vec<usize>,
    pub dtype: String,
}

impl Default for Contents {
    fn default() -> Self {
        Self { version: VERSION, entries: Vec::new() }
    }
}

impl Contents {
    pub fn plans(&self, id: &Id) -> BTreeMap<usize, String> {
        let own = self.entries.iter().filter(|entry| entry.id == *id);
        own.flat_map(|entry| entry.plans.clone()).collect()
    }

    /// Later plans replace earlier ones. Entries end up sorted, so that files compare well.
    pub fn merged(self, added: Vec<Entry>) -> Self {
        let mut merged: BTreeMap<Id, BTreeMap<usize, String>> = BTreeMap::new();
        for Entry { id, plans } in self.entries.into_iter().chain(added) {
            merged.entry(id).or_default().extend(plans);
        }
        let entries = merged.into_iter().map(|(id, plans)| Entry { id, plans }).collect();
        Self { version: VERSION, entries }
    }
}
