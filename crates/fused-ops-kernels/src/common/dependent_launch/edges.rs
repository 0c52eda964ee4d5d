//! CubeCL cannot pass a launch the attribute that asks for PDL. A graph says the same by the type of
//! an edge, and may be edited while it is captured.

use cubecl::{client::Client, cuda::CudaRuntime};
use cubecl_common::device_handle::DeviceHandle;
use cubecl_environment::stream::StreamId;
use cubecl_server::{command::DeviceStream, runtime::Runtime, stream::WriteScoped};
use cudarc::driver::sys::{
    CUgraph, CUgraphNode, CUgraphNodeType, CUresult, CUstream, cuGetProcAddress_v2,
    cuGraphNodeGetType,
};
use std::{
    ffi::{CStr, c_void},
    ptr::{null, null_mut},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicPtr, Ordering::Relaxed},
    },
};

type Server = <CudaRuntime as Runtime>::Server;
/// `CUgraphEdgeData`: the source's port, the target's port, the type, and padding.
type Edge = [u8; 8];
type CaptureInfo = unsafe extern "C" fn(
    CUstream,
    *mut u32,
    *mut u64,
    *mut CUgraph,
    *mut *const CUgraphNode,
    *mut *const Edge,
    *mut usize,
) -> CUresult;
type ChangeEdges = unsafe extern "C" fn(
    CUgraph,
    *const CUgraphNode,
    *const CUgraphNode,
    *const Edge,
    usize,
) -> CUresult;

const ORDINARY: Edge = [0; 8];
const PROGRAMMATIC: Edge = [1, 0, 1, 0, 0, 0, 0, 0];
/// The release of CUDA that gave edges their types.
const VERSION: i32 = 12_030;

/// Looked up at run time, as cudarc declares them only if it was built with a recent toolkit.
struct Driver {
    capture_info: CaptureInfo,
    add: ChangeEdges,
    remove: ChangeEdges,
}

static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| {
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) }.result().ok()?;
    // SAFETY: these are the functions' signatures in that release.
    (version >= VERSION).then(|| unsafe {
        Some(Driver {
            capture_info: function(c"cuStreamGetCaptureInfo")?,
            add: function(c"cuGraphAddDependencies")?,
            remove: function(c"cuGraphRemoveDependencies")?,
        })
    })?
});

/// # Safety
/// `F` is the type of a pointer to that function.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    let mut address: *mut c_void = null_mut();
    // SAFETY: the name ends in a NUL, and the last argument is optional.
    unsafe { cuGetProcAddress_v2(name.as_ptr(), &mut address, VERSION, 0, null_mut()) }
        .result()
        .ok()?;
    // SAFETY: the caller's promise.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// If `launch` adds a kernel to a graph right after another, makes the edge between them programmatic.
pub fn loosen(client: &Client, launch: impl FnOnce()) {
    let Some(driver) = &*DRIVER else { return launch() };
    let before = Arc::new(AtomicPtr::new(null_mut()));
    let noted = before.clone();
    with_last_kernel(client, driver, move |_, node| noted.store(node, Relaxed));
    launch();
    with_last_kernel(client, driver, move |graph, to| {
        let from = before.load(Relaxed);
        // SAFETY: both are nodes of the graph, which lives until its capture ends.
        let change =
            |how: ChangeEdges, edge: &Edge| unsafe { how(graph, &from, &to, edge, 1) }.result();
        if !from.is_null() && from != to && change(driver.remove, &ORDINARY).is_ok() {
            let added =
                change(driver.add, &PROGRAMMATIC).or_else(|_| change(driver.add, &ORDINARY));
            added.expect("a graph takes back the edge that it had");
        }
    });
}

/// Runs `work` in turn with the stream's launches, if it is then recording and ends in one kernel.
fn with_last_kernel(
    client: &Client,
    driver: &'static Driver,
    work: impl FnOnce(CUgraph, CUgraphNode) + Send + 'static,
) {
    let id = StreamId::current();
    DeviceHandle::<Server>::new(client.service_id().device).submit(move |server| {
        let Ok(mut streams) = server.write_streams().resolve(id, std::iter::empty()) else {
            return;
        };
        let stream = streams.current().signal();
        let (mut status, mut number, mut graph) = (0, 0, null_mut());
        let (mut nodes, mut edges, mut count) = (null(), null(), 0);
        let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: the stream is a live one of CubeCL's, and this is its context's thread. The driver
        // gives `count` nodes, which stay valid until the next call on the stream.
        unsafe {
            let asked = (driver.capture_info)(
                stream,
                &mut status,
                &mut number,
                &mut graph,
                &mut nodes,
                &mut edges,
                &mut count,
            );
            if asked.result().is_ok()
                && count == 1
                && cuGraphNodeGetType(*nodes, &mut kind).result().is_ok()
                && kind == CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL
            {
                work(graph, *nodes);
            }
        }
    });
}
