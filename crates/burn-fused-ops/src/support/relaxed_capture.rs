//! Captures that leave other threads free to work.
//!
//! On CUDA and HIP, CubeCL captures in the driver's global mode, where a wait or an allocation on any
//! other thread fails, and ruins the capture. So the recording is opened here, in the relaxed mode.

use cubecl::{client::Client, server::ServerError};

/// In place of `Client::start_capture`. It returns a number for [`forget_recorded_metadata`].
pub(crate) fn start(client: &Client) -> Result<usize, ServerError> {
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
        _ => client.start_capture().map(|()| 0),
    }
}

/// Follows a recording, even one that failed, at whose [`start`] CubeCL had `cached` buffers of launch metadata.
///
/// CubeCL shares such a buffer among all launches with the same shapes and scalars. It also caches one that is
/// first needed during a recording, though only a replay fills that, so another launch would read stale memory.
/// The cache cannot drop one entry, so it is emptied. A graph guards the pages of the buffers that it reads.
#[cfg_attr(not(any(feature = "cuda", feature = "rocm")), allow(unused_variables))]
pub(crate) fn forget_recorded_metadata(client: &Client, cached: usize) -> Result<(), ServerError> {
    match client.name() {
        #[cfg(feature = "cuda")]
        "cuda" => server::forget_recorded_metadata::<server::Cuda, _>(client, cached),
        #[cfg(feature = "rocm")]
        "hip" => server::forget_recorded_metadata::<server::Hip, _>(client, cached),
        _ => Ok(()),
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
    ) -> Result<usize, ServerError>
    where
        S: DeviceService + WriteScoped<Streams = MultiStream<B>>,
        B: EventStreamBackend<Stream: DeviceStream>,
    {
        // The recording needs the staging buffers that the runs before it dropped, and two flushes free them.
        client.flush().and_then(|()| client.flush())?;
        with_streams::<S, B, _>(client, |streams| {
            let mut streams = streams.resolve(StreamId::current(), std::iter::empty())?;
            let stream = streams.current();
            stream.capturing().begin()?;
            checked("starting a capture", begin(stream.signal())).map_err(|refusal| {
                stream.info_cache().capture_discard();
                stream.capturing().abort();
                ServerError::from(refusal)
            })?;
            Ok(stream.info_cache().len())
        })
    }

    pub fn forget_recorded_metadata<S, B>(client: &Client, cached: usize) -> Result<(), ServerError>
    where
        S: DeviceService + WriteScoped<Streams = MultiStream<B>>,
        B: EventStreamBackend<Stream: DeviceStream>,
    {
        with_streams::<S, B, _>(client, |streams| {
            let mut streams = streams.resolve(StreamId::current(), std::iter::empty())?;
            let cache = streams.current().info_cache();
            if cache.len() != cached {
                cache.clear();
            }
            Ok(())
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
        with_streams::<S, B, _>(client, |streams| {
            pool.map(|value| StreamId { value })
                .try_for_each(|id| streams.resolve(id, std::iter::once(&newest)).map(drop))
        })
    }

    fn with_streams<S, B, T: Send>(
        client: &Client,
        work: impl FnOnce(&mut MultiStream<B>) -> Result<T, ServerError> + Send,
    ) -> Result<T, ServerError>
    where
        S: DeviceService + WriteScoped<Streams = MultiStream<B>>,
        B: EventStreamBackend,
    {
        let server = DeviceHandle::<S>::new(client.service_id().device);
        let outcome = server.submit_blocking(|server| work(server.write_streams()));
        outcome.unwrap_or_else(|failure| failure.resume())
    }
}
