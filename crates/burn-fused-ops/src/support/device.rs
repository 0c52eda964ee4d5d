//! What lies behind a Burn device that runs kernels.

use burn::tensor::{DType, Device};
use cubecl::client::Client;
use fused_ops_kernels::common::{Half, Hardware};

/// The properties of a device that runs kernels.
pub(crate) fn hardware(device: &Device) -> Option<Hardware> {
    client(device).as_ref().map(Hardware::of)
}

/// The bytes of memory that `device` has in all, if its runtime says.
///
/// ```
/// assert_eq!(burn_fused_ops::device_memory(&burn::tensor::Device::flex()), None);
/// ```
pub fn device_memory(device: &Device) -> Option<u64> {
    client(device)?.properties().memory.max_memory()
}

/// Whether Burn's own ops work in `dtype` on `device`, as a whole model needs.
///
/// CubeCL's CPU runtime claims bf16, but on most processors its kernels then call a routine that libgcc
/// lacks before 13, and leave their output unwritten. This crate's ops avoid that routine.
///
/// ```
/// # use burn::tensor::{DType, Device};
/// assert!(burn_fused_ops::supports_dtype(&Device::flex(), DType::BF16));
/// ```
pub fn supports_dtype(device: &Device, dtype: DType) -> bool {
    let is_cpu = |client: Client| client.properties().hardware.num_cpu_cores.is_some();
    device.supports_dtype(dtype) && !(dtype == DType::BF16 && client(device).is_some_and(is_cpu))
}

/// The client of a device that runs kernels.
pub(crate) fn client(device: &Device) -> Option<Client> {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "kernels")]
        burn::backend::DispatchDevice::Cube(cube) => Some(cube.client()),
        #[allow(unreachable_patterns, reason = "the other variants depend on Burn's features")]
        _ => None,
    }
}

/// The kernels' name for `dtype`, if it has 16 bits.
pub fn half_of(dtype: DType) -> Option<Half> {
    match dtype {
        DType::F16 => Some(Half::F16),
        DType::BF16 => Some(Half::Bf16),
        _ => None,
    }
}
