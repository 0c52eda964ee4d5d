//! Compiles kernels on many cores. A device's CubeCL server compiles one at a time, so each thread
//! here has a server of its own, and leaves its work in the kernel cache for the device's to load.

use super::kernel_cache;
use cubecl::{
    CubeCount, CubeKernel,
    client::Client,
    device::DeviceId,
    dry_run::LaunchMode,
    server::{KernelArguments, Server},
};
use std::{
    sync::{Mutex, mpsc},
    thread,
};

/// Each holds a compiler's memory, and by now the slowest kernel sets the pace.
const MOST_THREADS: usize = 16;

pub struct Compilers {
    device: DeviceId,
    new_server: fn(DeviceId) -> Box<dyn Server>,
    threads: usize,
}

impl Compilers {
    /// Absent where their work would not reach `client`, or would save no time.
    pub fn beside(client: &Client) -> Option<Self> {
        let new_server: Option<fn(DeviceId) -> Box<dyn Server>> = match client.name() {
            #[cfg(feature = "cuda")]
            "cuda" => Some(new_server::<cubecl::cuda::CudaRuntime>),
            #[cfg(feature = "rocm")]
            "hip" => Some(new_server::<cubecl::hip::HipRuntime>),
            _ => None,
        };
        let threads = thread::available_parallelism().ok()?.get().min(MOST_THREADS);
        let compilers =
            Self { device: client.service_id().device, new_server: new_server?, threads };
        (kernel_cache::is_on() && threads > 1).then_some(compilers)
    }

    /// Calls `compiled` as each kernel ends. One that fails is left for its first launch to report.
    pub fn compile(&self, kernels: Vec<Box<dyn CubeKernel>>, mut compiled: impl FnMut()) {
        let threads = self.threads.min(kernels.len());
        let queue = Mutex::new(kernels.into_iter());
        let next = || queue.lock().ok()?.next();
        let (sender, ended) = mpsc::channel();
        thread::scope(|scope| {
            for sender in std::iter::repeat_n(sender, threads) {
                scope.spawn(move || {
                    let mut server = (self.new_server)(self.device);
                    while let Some(kernel) = next() {
                        let (cubes, stream) =
                            (CubeCount::new_single(), burn::tensor::StreamId::current());
                        // SAFETY: a skipped launch only compiles, and touches no argument.
                        unsafe {
                            server.launch(
                                kernel,
                                cubes,
                                KernelArguments::new(),
                                stream,
                                LaunchMode::Skip,
                            );
                        }
                        sender.send(()).ok();
                    }
                });
            }
            ended.iter().for_each(|()| compiled());
        });
    }
}

#[cfg(any(feature = "cuda", feature = "rocm"))]
fn new_server<R: cubecl_runtime::runtime::Runtime>(device: DeviceId) -> Box<dyn Server> {
    Box::new(<R::Server as burn::backend::DeviceService>::init(device))
}
