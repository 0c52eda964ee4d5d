//! The plans that warm-up chose, for each device of the process.

use super::{Key, Plan};
use cubecl::{client::Client, device::DeviceId};
use std::{
    any::TypeId,
    collections::HashMap,
    sync::{LazyLock, PoisonError, RwLock},
};

/// The plan at index `i` serves up to `2^i` rows.
type Table = HashMap<(DeviceId, TypeId, Key), Vec<Plan>>;

static TUNED: LazyLock<RwLock<Table>> = LazyLock::new(RwLock::default);

pub fn bucket(rows: usize) -> usize {
    rows.next_power_of_two().ilog2() as usize
}

/// Two runtimes may give their devices one id, so the runtime's type is part of it.
fn place(client: &Client, key: Key) -> (DeviceId, TypeId, Key) {
    (client.service_id().device, client.service_id().service, key)
}

pub fn find(client: &Client, key: Key, rows: usize) -> Option<Plan> {
    let table = TUNED.read().unwrap_or_else(PoisonError::into_inner);
    table.get(&place(client, key))?.get(bucket(rows)).copied()
}

/// Replaces the first buckets, and keeps any later ones.
pub fn install(client: &Client, key: Key, plans: &[Plan]) {
    let mut table = TUNED.write().unwrap_or_else(PoisonError::into_inner);
    let known = table.entry(place(client, key)).or_default();
    known.splice(..plans.len().min(known.len()), plans.iter().copied());
}
