//! Finds which kernels some calls would launch, without compiling or running any.

use cubecl::prelude::*;
use cubecl_environment::stream::StreamId;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// Its launches are listed. A stream, unlike a thread, follows a call through Fusion, and no other
/// work of the process is on it.
static STREAM: LazyLock<StreamId> = LazyLock::new(StreamId::allocate);
static LISTED: Mutex<Vec<Box<dyn CubeKernel>>> = Mutex::new(Vec::new());

/// Runs `calls`, and returns each kernel that they would have launched, once. They must wait for their
/// ops before they return. What those ops would write is left as it was.
pub fn list<T>(calls: impl FnOnce() -> T) -> (T, Vec<Box<dyn CubeKernel>>) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    // A listing that panicked has left its kernels.
    lock(&LISTED).clear();
    let result = STREAM.executes(calls);
    (result, std::mem::take(&mut lock(&LISTED)))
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
    StreamId::current() == *STREAM
}

pub(crate) fn add(kernel: impl CubeKernel) {
    let (kernel, mut listed) = (Unchecked(kernel), lock(&LISTED));
    let id = kernel.id();
    if listed.iter().all(|known| known.id() != id) {
        listed.push(Box::new(kernel));
    }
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
