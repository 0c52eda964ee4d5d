//! Captures that leave other threads free to work.
//!
//! On CUDA and HIP, CubeCL captures in the driver's global mode, where a wait or an allocation on any
//! other thread fails, and ruins the capture. So the recording is opened here, in the relaxed mode.

use cubecl::{client::Client, server::ServerError};

/// In place of `Client::start_capture`.
pub(crate) fn start(client: &Client) -> Result<(), ServerError> {
    match client.name() {
        #[cfg(feature = "cuda")]
        "cuda" => server::start::<server::Cuda, _>(client, |stream| {
            use cudarc::driver::sys::{CUstreamCaptureMode, cuStreamBeginCapture_v2};
            let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the stream is a live one of CubeCL's, and this is its context's thread.
            unsafe { cuStreamBeginCapture_v2(stream, mode) as u32 }
        }),
        #[cfg(feature = "rocm")]
        "hip" => server::start::<server::Hip, _>(client, |stream| {
            let mode = cubecl_hip_sys::hipStreamCaptureMode_hipStreamCaptureModeRelaxed;
            // SAFETY: as above.
            unsafe { cubecl_hip_sys::hipStreamBeginCapture(stream, mode) }
        }),
        _ => client.start_capture(),
    }
}

/// Orders every other stream after all that this one has allocated. A stream's first use of such
/// memory would otherwise wait on this one, and during a capture be drawn into it.
pub(crate) fn share_memory(client: &Client) -> Result<(), ServerError> {
    match client.name() {
        #[cfg(feature = "cuda")]
        "cuda" => server::share_memory::<server::Cuda, _>(client),
        #[cfg(feature = "rocm")]
        "hip" => server::share_memory::<server::Hip, _>(client),
        _ => Ok(()),
    }
}

#[cfg(any(feature = "cuda", feature = "rocm"))]
mod server {
    use burn::{
        backend::{DeviceHandle, DeviceService},
        tensor::StreamId,
    };
    use cubecl::{
        client::Client,
        config::{CubeClRuntimeConfig, RuntimeConfig},
        server::ServerError,
    };
    use cubecl_server::{
        command::DeviceStream,
        driver::checked,
        runtime::Runtime,
        stream::{EventStreamBackend, MultiStream, WriteScoped},
    };

    #[cfg(feature = "cuda")]
    pub type Cuda = <cubecl::cuda::CudaRuntime as Runtime>::Server;
    #[cfg(feature = "rocm")]
    pub type Hip = <cubecl::hip::HipRuntime as Runtime>::Server;

    /// The steps of CubeCL's own `Window::begin`, with `begin` as the driver's call.
    pub fn start<S, B>(
        client: &Client,
        begin: fn(<B::Stream as DeviceStream>::Signal) -> u32,
    ) -> Result<(), ServerError>
    where
        S: DeviceService + WriteScoped<Streams = MultiStream<B>>,
        B: EventStreamBackend<Stream: DeviceStream>,
    {
        // The recording needs the staging buffers that the runs before it dropped, and two flushes free them.
        client.flush().and_then(|()| client.flush())?;
        with_streams::<S, B>(client, |streams| {
            let mut streams = streams.resolve(StreamId::current(), std::iter::empty())?;
            let stream = streams.current();
            stream.capturing().begin()?;
            checked("starting a capture", begin(stream.signal())).map_err(|refusal| {
                stream.info_cache().capture_discard();
                stream.capturing().abort();
                refusal.into()
            })
        })
    }

    pub fn share_memory<S, B>(client: &Client) -> Result<(), ServerError>
    where
        S: DeviceService + WriteScoped<Streams = MultiStream<B>>,
        B: EventStreamBackend,
    {
        let newest = client.empty(1).binding();
        // Threads that have not started yet will take one of these too.
        let pool = 0..u64::from(CubeClRuntimeConfig::get().streaming.max_streams);
        with_streams::<S, B>(client, |streams| {
            pool.map(|value| StreamId { value })
                .try_for_each(|id| streams.resolve(id, std::iter::once(&newest)).map(drop))
        })
    }

    fn with_streams<S, B>(
        client: &Client,
        work: impl FnOnce(&mut MultiStream<B>) -> Result<(), ServerError> + Send,
    ) -> Result<(), ServerError>
    where
        S: DeviceService + WriteScoped<Streams = MultiStream<B>>,
        B: EventStreamBackend,
    {
        let server = DeviceHandle::<S>::new(client.service_id().device);
        let outcome = server.submit_blocking(|server| work(server.write_streams()));
        outcome.unwrap_or_else(|failure| failure.resume())
    }
}
