//! Finds which kernels some calls would launch, without compiling or running any.

use cubecl::{
    config::{CubeClRuntimeConfig, RuntimeConfig},
    prelude::*,
};
use cubecl_environment::stream::StreamId;
use std::{
    ops::Range,
    sync::{Mutex, MutexGuard, PoisonError},
};

/// Launches on these streams are listed. A stream, unlike a thread, follows a call through Fusion.
/// CubeCL counts its own ids from 0 or sets their top bit, and has fewer than 256 queues.
const STREAMS: Range<u64> = 1 << 62..(1 << 62) + 256;
static LISTED: Mutex<Vec<(KernelId, Box<dyn CubeKernel>)>> = Mutex::new(Vec::new());

/// Runs `calls`, and returns each kernel that they would have launched, once. They must wait for their
/// ops before they return. What those ops would write is left as it was.
pub fn list<T>(calls: impl FnOnce() -> T) -> (T, Vec<Box<dyn CubeKernel>>) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    // A listing that panicked has left its kernels.
    lock(&LISTED).clear();
    let queues = CubeClRuntimeConfig::get().streaming.max_streams;
    let result = twin_of(StreamId::current(), queues.into()).executes(calls);
    (result, lock(&LISTED).drain(..).map(|(_, kernel)| kernel).collect())
}

/// A kernel's `launch_unchecked`, except within [`list`].
macro_rules! launch_or_list {
    ($($kernel:ident)::+($client:expr, $($argument:expr),* $(,)?)) => {
        if $crate::listing::is_open() {
            $crate::listing::add($($kernel)::+::create_dummy_kernel(
                $client.properties_shared(),
                $client.target_properties_shared(),
                $($argument),*
            ))
        } else {
            $($kernel)::+::launch_unchecked($client, $($argument),*)
        }
    };
}
pub(crate) use launch_or_list;

pub(crate) fn is_open() -> bool {
    STREAMS.contains(&StreamId::current().value)
}

pub(crate) fn add(kernel: impl CubeKernel) {
    let (kernel, mut listed) = (Unchecked(kernel), lock(&LISTED));
    let id = kernel.id();
    if listed.iter().all(|(known, _)| *known != id) {
        listed.push((id, Box::new(kernel)));
    }
}

/// The listing stream that shares the device queue of `stream`. Burn's own kernels still run in a
/// listing, and after one on a queue of its own an H200 took about 0.3 µs longer a launch.
fn twin_of(stream: StreamId, queues: u64) -> StreamId {
    let value = STREAMS.clone().find(|value| value % queues == stream.value % queues);
    StreamId { value: value.expect("a stream for each queue") }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// CubeCL's dummy kernels have bounds checks, and so another id than the kernels that we launch.
struct Unchecked<K>(K);

impl<K: CubeKernel> KernelMetadata for Unchecked<K> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn id(&self) -> KernelId {
        self.0.id().mode(ExecutionMode::Unchecked)
    }

    fn address_type(&self) -> ElemType {
        self.0.address_type()
    }
}

impl<K: CubeKernel> CubeKernel for Unchecked<K> {
    fn define(&self) -> KernelDefinition {
        let mut definition = self.0.define();
        definition.settings.execution_mode = ExecutionMode::Unchecked;
        definition
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_shares_its_callers_queue_but_not_its_stream() {
        for (value, queues) in [(0, 128), (5, 1), (254, 255), (u64::MAX, 7)] {
            let twin = twin_of(StreamId { value }, queues);
            assert_eq!(twin.value % queues, value % queues);
            assert!(twin.executes(is_open) && !StreamId { value }.executes(is_open));
        }
    }
}
