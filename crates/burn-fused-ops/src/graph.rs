//! Recorded launches, on CubeCL's own client. `burn::tensor::capture` would keep the step's state
//! borrowed, would hide a failed recording behind a slow one, and replays through Fusion's thread.

use crate::{Error, plan::client};
use burn::tensor::{Device, Int, Tensor};
use cubecl::{client::Client, server::Handle};

/// Fusion plans its kernels in one run, and allocates for them in the next.
const REHEARSALS: usize = 2;

/// Something that a step wrote.
pub(crate) struct Written(Box<dyn FnOnce() -> Handle>);

pub(crate) struct Graph {
    client: Client,
    graph: cubecl::client::Graph,
    /// What the step returned. Each replay writes it again.
    output: Handle,
}

macro_rules! constructor {
    ($name:ident, $resolve:ident $(, $kind:ty)?) => {
        /// The tensor must be on a device that runs kernels.
        #[cfg_attr(not(feature = "kernels"), allow(unused_variables))]
        pub fn $name<const D: usize>(tensor: Tensor<D $(, $kind)?>) -> Self {
            #[cfg(not(feature = "kernels"))]
            return Self(Box::new(|| unreachable!("no device of this build runs kernels")));
            #[cfg(feature = "kernels")]
            Self(Box::new(|| {
                let tensor = tensor.try_into_primitive::<burn::backend::Cube>();
                let tensor = tensor.expect("a device that runs kernels");
                #[cfg(feature = "fusion")]
                let tensor = tensor.client.clone().$resolve::<burn_cubecl::CubeBackend>(tensor);
                tensor.handle
            }))
        }
    };
}

impl Written {
    constructor!(floats, resolve_tensor_float);
    constructor!(ints, resolve_tensor_int, Int);

    /// Launches all that Fusion still holds.
    fn launched(self) -> Handle {
        self.0()
    }

    /// Waits for it. CubeCL reports a kernel that did not compile only with what that should have written.
    pub fn check(self, client: &Client) -> Result<(), Error> {
        self.awaited(client).map(drop)
    }

    fn awaited(self, client: &Client) -> Result<Handle, Error> {
        let output = self.launched();
        cubecl::future::block_on(client.sync_buffers([&output])).map_err(Error::device)?;
        Ok(output)
    }
}

impl Graph {
    /// Runs `step` to fill the memory pool, since a recording cannot allocate, and then records it.
    /// On a device without graphs it does neither.
    pub fn capture(
        device: &Device,
        mut step: impl FnMut() -> Written,
    ) -> Result<Option<Self>, Error> {
        let Some(client) = client(device) else { return Ok(None) };
        device.flush().map_err(Error::device)?;
        client.graph_prepare().map_err(Error::device)?;
        if !client.is_capturing() {
            return Ok(None);
        }
        // Their outputs are freed together, which leaves the pool room to spare. How much a run takes
        // depends on when the device's thread sees each tensor dropped.
        let outputs: Result<Vec<Handle>, Error> =
            (0..REHEARSALS).map(|_| step().awaited(&client)).collect();
        let started =
            outputs.map(drop).and_then(|()| client.start_capture().map_err(Error::device));
        let recorded = started.map(|()| step().launched());
        // Whatever happened, since only this disarms the stream.
        let graph = client.stop_capture().map_err(Error::device);
        match recorded.and_then(|output| Ok((graph?, output))) {
            Ok((graph, output)) => Ok(Some(Self { client, graph, output })),
            Err(cause) => Err(Error::Device(format!("a graph cannot be captured: {cause}"))),
        }
    }

    /// # Safety
    /// What the step touched still exists, Fusion holds no work on it, and no other stream uses it
    /// until the replay has ended.
    pub unsafe fn replay(&self) -> Result<(), Error> {
        // SAFETY: the caller's promise is the one that this asks for.
        unsafe { self.graph.replay() }.map_err(Error::device)
    }

    /// The output's memory, after the replays of this stream.
    pub fn read(&self) -> Result<Vec<i32>, Error> {
        let bytes = self.client.read_one(self.output.clone()).map_err(Error::device)?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Graph")
    }
}
