use crate::*;

/// By the numbers of `CUdevice_attribute`.
fn attribute(number: u32) -> i32 {
    let capability = || setting::<String>("CHIP").replace("sm_", "").parse().unwrap_or(0);
    match number {
        1..=3 => MAX_UNITS,
        4 => 64,
        5 => i32::MAX,
        6 | 7 => 65_535,
        10 => setting("LANES"),
        16 => setting("PROCESSORS"),
        75 => capability() / 10,
        76 => capability() % 10,
        97 => setting("SHARED_BYTES"),
        _ => 0,
    }
}

driver! {
    fn cuDriverGetVersion(version: *mut i32) { *version = 13_000 }
    fn cuDeviceGetCount(count: *mut i32) { *count = 1 }
    fn cuDeviceGet(device: *mut i32) { *device = 0 }
    fn cuDeviceGetName(name: *mut c_char) { write_chip(name, "") }
    fn cuDeviceGetAttribute(value: *mut i32, number: u32) { *value = attribute(number) }
    fn cuDeviceTotalMem_v2(bytes: *mut usize) { *bytes = MEMORY_BYTES }
    fn cuMemAlloc_v2(address: *mut usize, bytes: usize) { *address = allocate(bytes) }
    fn cuMemAllocAsync(address: *mut usize, bytes: usize) { *address = allocate(bytes) }
    fn cuMemAllocHost_v2(memory: *mut *mut c_void, bytes: usize) { *memory = calloc(1, bytes) }
    fn cuMemFreeHost(memory: *mut c_void) { free(memory) }
    fn cuMemcpyDtoHAsync_v2(target: *mut u8, _: usize, bytes: usize) { target.write_bytes(0, bytes) }
    fn cuEventElapsedTime(time: *mut f32) { *time = MILLISECONDS }
    fn cuEventElapsedTime_v2(time: *mut f32) { *time = MILLISECONDS }
    fn cuModuleLoadData(module: *mut usize, ptx: *const c_char) {
        *module = load(CStr::from_ptr(ptx).to_bytes())
    }
    fn cuModuleGetFunction(function: *mut usize, module: usize, entry: *const c_char) {
        *function = name(module, CStr::from_ptr(entry))
    }
    fn cuLaunchKernel(function: usize, _: u32, _: u32, _: u32, x: u32, y: u32, z: u32, shared: u32) {
        launch(function, x * y * z, shared)
    }
}

creators!(
    cuDevicePrimaryCtxRetain,
    cuEventCreate,
    cuGraphInstantiateWithFlags,
    cuStreamCreate,
    cuStreamCreateWithPriority,
);

ignored!(
    cuCtxGetStreamPriorityRange,
    cuCtxSetCurrent,
    cuDeviceGetPCIBusId,
    cuEventDestroy_v2,
    cuEventRecord,
    cuEventSynchronize,
    cuFuncSetAttribute,
    cuGetProcAddress_v2,
    cuGraphDestroy,
    cuGraphExecDestroy,
    cuGraphGetNodes,
    cuGraphLaunch,
    cuGraphUpload,
    cuInit,
    cuMemFreeAsync,
    cuMemFree_v2,
    cuMemcpy2DAsync_v2,
    cuMemcpyDtoDAsync_v2,
    cuMemcpyHtoDAsync_v2,
    cuStreamBeginCapture_v2,
    cuStreamDestroy_v2,
    cuStreamEndCapture,
    cuStreamSynchronize,
    cuStreamWaitEvent,
    cuTensorMapEncodeTiled,
);
