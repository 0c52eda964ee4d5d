//! A recorded step. `burn::tensor::capture` would keep the step's state borrowed, and would turn a
//! failed recording into a slow one without a word.

use crate::{Error, plan::client};
use burn::{
    backend::{Backend, BackendGraph, Dispatch},
    tensor::Device,
};

/// Fusion plans its kernels in the first run, and allocates for them in the second.
const REHEARSALS: usize = 3;

pub struct Graph(BackendGraph<Dispatch>);

impl Graph {
    /// Runs `step` a few times, and then records it if the device can.
    pub fn capture(device: &Device, mut step: impl FnMut()) -> Result<Option<Self>, Error> {
        let Some(client) = client(device) else { return Ok(None) };
        // Before the stream is armed, where a panic of the model would leave it so.
        step();
        device.sync().map_err(Error::device)?;
        let dispatch = device.as_dispatch();
        Dispatch::graph_prepare(dispatch).map_err(Error::device)?;
        if !client.is_capturing() {
            return Ok(None);
        }
        let rehearsed = (0..REHEARSALS).try_for_each(|_| {
            step();
            device.sync()
        });
        let recorded =
            rehearsed.and_then(|()| Dispatch::graph_start_capture(dispatch)).map(|()| step());
        // Whatever happened, since only this disarms the stream.
        let graph = Dispatch::graph_stop_capture(dispatch);
        let failed = |cause| Error::Device(format!("the decode step cannot be captured: {cause}"));
        recorded.and(graph).map(|graph| Some(Self(graph))).map_err(failed)
    }

    /// # Safety
    /// As `burn::tensor::Graph::replay`: what the step touched still exists, nothing else uses it
    /// until the replay has ended, and this is the stream that captured it.
    pub unsafe fn replay(&self, device: &Device) -> Result<(), Error> {
        // SAFETY: the caller's promise is the one that this asks for.
        unsafe { Dispatch::graph_replay(device.as_dispatch(), &self.0) }.map_err(Error::device)
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Graph")
    }
}
