//! Recorded launches, on CubeCL's own client. `burn::tensor::capture` would keep the step's state
//! borrowed, would hide a failed recording behind a slow one, and replays through Fusion's thread.

use super::{
    device::client,
    error::Error,
    exclusion::{alone, between_captures},
    fault::caught,
    output::StepOutput,
    relaxed_capture,
};
use burn::tensor::Device;
use cubecl::{client::Client, server::Handle};

/// Fusion plans its kernels in one run, and allocates for them in the next.
const WARM_UP_RUNS: usize = 2;

pub(crate) struct Graph {
    client: Client,
    /// Absent only while it is dropped.
    graph: Option<cubecl::client::Graph>,
    /// What the step returned. Each replay writes it again.
    output: Handle,
}

/// Whether a graph on one stream may use memory of another. On CUDA and HIP, CubeCL has a thread wait
/// for each such launch before it lets the memory go, and that wait breaks a capture.
pub(crate) fn captures_across_streams(client: &Client) -> bool {
    !matches!(client.name(), "cuda" | "hip")
}

impl Graph {
    /// Lets other threads use this stream's tensors, as they are now, during its captures.
    pub fn announce(device: &Device) -> Result<(), Error> {
        let Some(client) = client(device) else { return Ok(()) };
        device.flush().map_err(Error::execution)?;
        between_captures(|| relaxed_capture::share_memory(&client)).map_err(Error::server)
    }

    /// Runs `step` to fill the memory pool, since a recording cannot allocate, and then records it.
    /// On a device without graphs it does neither. [`Self::announce`] comes first.
    pub fn capture(
        device: &Device,
        step: impl FnMut() -> Result<StepOutput, Error>,
    ) -> Result<Option<Self>, Error> {
        let Some(client) = client(device) else { return Ok(None) };
        alone(|| Self::record(device, client, step))
    }

    fn record(
        device: &Device,
        client: Client,
        mut step: impl FnMut() -> Result<StepOutput, Error>,
    ) -> Result<Option<Self>, Error> {
        device.flush().map_err(Error::execution)?;
        client.graph_prepare().map_err(Error::server)?;
        if !client.is_capturing() {
            return Ok(None);
        }
        let mut cached = None;
        let recorded = caught(Error::Model, || {
            // Their outputs are freed together, which leaves the pool room to spare. How much a run
            // takes depends on when the device's thread sees each tensor dropped.
            let outputs = (0..WARM_UP_RUNS).map(|_| step()?.awaited());
            drop(outputs.collect::<Result<Vec<_>, Error>>()?);
            cached = Some(relaxed_capture::start(&client).map_err(Error::server)?);
            step()?.launched()
        });
        // Whatever happened, since only this disarms the stream.
        let graph = client.stop_capture().map_err(|error| match Error::server(error) {
            Error::Launch(source) => Error::Capture(source),
            typed => typed,
        });
        let forgotten =
            cached.map(|cached| relaxed_capture::forget_recorded_metadata(&client, cached));
        let (output, graph) = (recorded??, Some(graph?));
        forgotten.transpose().map_err(Error::server)?;
        Ok(Some(Self { client, graph, output }))
    }

    /// On a stream that may be another thread's, call it [`between_captures`].
    ///
    /// # Safety
    /// What the step touched still exists, Fusion holds no work on it, and no other stream uses it
    /// until the replay has ended.
    pub unsafe fn replay(&self) -> Result<(), Error> {
        let graph = self.graph.as_ref().expect("a graph that is not being dropped");
        // SAFETY: the caller's promise is the one that this asks for.
        unsafe { graph.replay() }.map_err(Error::server)
    }

    /// The output's `len` words, after the replays of this stream, and under the same lock.
    pub fn read(&self, len: usize) -> Result<Vec<i32>, Error> {
        let bytes = self.client.read_one(self.output.clone()).map_err(Error::server)?;
        // The allocation may be padded.
        Ok(bytemuck::pod_collect_to_vec(&bytes[..len * size_of::<i32>()]))
    }
}

impl Drop for Graph {
    /// CubeCL waits for the graph's stream before it destroys it.
    fn drop(&mut self) {
        between_captures(|| self.graph = None);
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Graph")
    }
}
