//! A wait that keeps CubeCL's thread for the device awake. That thread parks after a fraction of a step, and
//! waking it for the next replay would leave the device idle meanwhile.

use super::relaxed_capture::server::Cuda;
use burn::{backend::DeviceHandle, tensor::StreamId};
use cubecl::client::Client;
use cubecl_server::{command::DeviceStream, stream::WriteScoped};
use cudarc::driver::{result::event, sys};
use std::sync::mpsc::{self, TryRecvError};

/// Returns once the work that this stream has now has ended or failed, or at once on a runtime other than
/// CUDA. It reports nothing, as the read that follows does.
pub(crate) fn await_stream(client: &Client) {
    if client.name() != "cuda" {
        return;
    }
    let (server, id) = (DeviceHandle::<Cuda>::new(client.service_id().device), StreamId::current());
    let record = move |server: &mut Cuda| {
        let mut streams = server.write_streams().resolve(id, std::iter::empty()).ok()?;
        let marker = event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).ok()?;
        // SAFETY: the stream is a live one of CubeCL's, and this is its context's thread.
        unsafe { event::record(marker, streams.current().signal()) }.ok();
        Some(marker.expose_provenance())
    };
    let Some(address) = ask(&server, record).flatten() else { return };
    let is_running = move |_: &mut Cuda| {
        let marker: sys::CUevent = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the event lives until the first query that finds no work running, which is the last.
        unsafe {
            let is_running = sys::cuEventQuery(marker) == sys::CUresult::CUDA_ERROR_NOT_READY;
            if !is_running {
                event::destroy(marker).ok();
            }
            is_running
        }
    };
    while ask(&server, is_running) == Some(true) {}
}

/// `submit_blocking`, but this thread stays awake too.
fn ask<T: Send + 'static>(
    server: &DeviceHandle<Cuda>,
    question: impl FnOnce(&mut Cuda) -> T + Send + 'static,
) -> Option<T> {
    let (sender, answer) = mpsc::channel();
    server.submit(move |server| _ = sender.send(question(server)));
    server.flush_queue();
    loop {
        match answer.try_recv() {
            Err(TryRecvError::Empty) => std::thread::yield_now(),
            outcome => return outcome.ok(),
        }
    }
}
