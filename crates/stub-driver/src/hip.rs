use crate::*;
use cubecl_hip_sys::hipDeviceProp_tR0600;

/// The driver is given no length. LLD puts the table of sections last.
///
/// # Safety
/// `start` is that of a whole 64-bit ELF file, which outlives the result.
unsafe fn elf_file<'a>(start: *const u8) -> &'a [u8] {
    // SAFETY: the header has `e_shoff`, `e_shentsize` and `e_shnum` at these places.
    unsafe {
        let table = start.add(40).cast::<usize>().read_unaligned();
        let [size, count] = start.add(58).cast::<[u16; 2]>().read_unaligned().map(usize::from);
        std::slice::from_raw_parts(start, table + size * count)
    }
}

driver! {
    fn hipGetDevice(index: *mut i32) { *index = 0 }
    fn hipGetDeviceCount(count: *mut i32) { *count = 1 }
    fn hipGetDevicePropertiesR0600(properties: *mut hipDeviceProp_tR0600) {
        properties.write_bytes(0, 1);
        let properties = &mut *properties;
        write_chip(properties.name.as_mut_ptr());
        write_chip(properties.gcnArchName.as_mut_ptr());
        properties.warpSize = setting("LANES");
        properties.multiProcessorCount = setting("PROCESSORS");
        properties.sharedMemPerBlock = setting("SHARED_BYTES");
        properties.maxThreadsPerBlock = MAX_UNITS;
        properties.maxThreadsDim = [MAX_UNITS; 3];
        properties.maxGridSize = [i32::MAX, 65_535, 65_535];
        properties.textureAlignment = 256;
    }
    fn hipMemGetInfo(free: *mut usize, total: *mut usize) { (*free, *total) = (MEMORY_BYTES, MEMORY_BYTES) }
    fn hipMalloc(address: *mut usize, bytes: usize) { *address = allocate(bytes) }
    fn hipHostMalloc(memory: *mut *mut c_void, bytes: usize) { *memory = calloc(1, bytes) }
    fn hipFreeHost(memory: *mut c_void) { free(memory) }
    fn hipMemcpyDtoHAsync(target: *mut u8, _: usize, bytes: usize) { target.write_bytes(0, bytes) }
    fn hipEventElapsedTime(time: *mut f32) { *time = MILLISECONDS }
    fn hipModuleLoadData(module: *mut usize, code: *const u8) { *module = load(elf_file(code)) }
    fn hipModuleGetFunction(function: *mut usize, module: usize, entry: *const c_char) {
        *function = name(module, CStr::from_ptr(entry))
    }
    fn hipModuleLaunchKernel(function: usize, _: u32, _: u32, _: u32, x: u32, y: u32, z: u32, shared: u32) {
        launch(function, x * y * z, shared)
    }
}

creators!(hipEventCreateWithFlags, hipGraphInstantiate, hipStreamCreateWithFlags);

ignored!(
    hipDeviceGetPCIBusId,
    hipEventDestroy,
    hipEventRecord,
    hipEventSynchronize,
    hipFree,
    hipGraphDestroy,
    hipGraphExecDestroy,
    hipGraphGetNodes,
    hipGraphLaunch,
    hipGraphUpload,
    hipMemPoolTrimTo,
    hipMemcpy2DAsync,
    hipMemcpyDtoDAsync,
    hipMemcpyHtoDAsync,
    hipSetDevice,
    hipSetDeviceFlags,
    hipStreamBeginCapture,
    hipStreamDestroy,
    hipStreamEndCapture,
    hipStreamSynchronize,
    hipStreamWaitEvent,
);
