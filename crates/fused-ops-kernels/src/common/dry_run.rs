//! Finds which kernels some calls would launch, without compiling or running any. CubeCL's own dry run
//! compiles them one at a time, and drops the launches of every thread.

use super::StreamLocal;
use cubecl::prelude::*;
use std::collections::HashSet;

static RUNS: StreamLocal<Kernels> = StreamLocal::unset();

/// Distinct kernels, in the order of their first launches.
#[derive(Default)]
pub struct Kernels {
    ids: HashSet<KernelId>,
    list: Vec<Box<dyn CubeKernel>>,
}

impl Kernels {
    /// Their ids.
    pub fn ids(&self) -> &HashSet<KernelId> {
        &self.ids
    }

    /// Adds those of `others` that are new.
    pub fn merge(&mut self, others: Self) {
        others.list.into_iter().for_each(|kernel| self.insert(kernel));
    }

    /// The kernels themselves.
    pub fn into_vec(self) -> Vec<Box<dyn CubeKernel>> {
        self.list
    }

    fn insert(&mut self, kernel: Box<dyn CubeKernel>) {
        if self.ids.insert(kernel.id()) {
            self.list.push(kernel);
        }
    }
}

/// Runs `calls`, and returns the kernels that they would have launched on the current stream. What
/// those would write is left as it was. Fusion must hold no op of the stream before or after `calls`.
pub fn collect<T>(client: &Client, calls: impl FnOnce() -> T) -> (T, Kernels) {
    RUNS.scope(client, Kernels::default(), calls)
}

/// Whether the current stream is within [`collect`].
pub fn is_open(client: &Client) -> bool {
    RUNS.is_set(client)
}

/// A kernel's `launch_unchecked`, except within [`collect`]. The kernel must call
/// [`await_earlier_kernels`](super::dependent_launch::await_earlier_kernels).
macro_rules! launch_or_collect {
    ($($kernel:ident)::+($client:expr, $($argument:expr),* $(,)?)) => {
        $crate::common::dry_run::launch_or_collect!($($kernel)::+($client, $($argument),*), overlaps: true)
    };
    ($($kernel:ident)::+($client:expr, $($argument:expr),* $(,)?), overlaps: $overlaps:expr) => {
        if $crate::common::dry_run::is_open($client) {
            $crate::common::dry_run::add($client, $($kernel)::+::create_dummy_kernel(
                $client.properties_shared(),
                $client.target_properties_shared(),
                $($argument),*
            ))
        } else {
            $crate::common::dependent_launch::launch_after($client, $overlaps, || {
                $($kernel)::+::launch_unchecked($client, $($argument),*)
            })
        }
    };
}
pub(crate) use launch_or_collect;

pub(crate) fn add(client: &Client, kernel: impl CubeKernel) {
    RUNS.with(client, |kernels| kernels.insert(Box::new(Unchecked(kernel))));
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
