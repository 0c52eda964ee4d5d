//! Choosing a device by name.

use anyhow::{Context, Result, bail};
use burn::tensor::Device;
use burn_fused_ops::check_device;
use clap::ValueEnum;
use std::path::Path;

/// A backend, as `--device` names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    /// Burn's CPU backend, with the host fallback
    Flex,
    /// Vulkan, Metal or DirectX
    Wgpu,
    /// CubeCL's CPU runtime
    Cpu,
    /// An NVIDIA GPU
    Cuda,
    /// An AMD GPU
    Rocm,
}

/// The backends for cards that this build has.
pub const BUILT: &[Backend] = &[
    #[cfg(feature = "cuda")]
    Backend::Cuda,
    #[cfg(feature = "rocm")]
    Backend::Rocm,
];

/// A device that is present.
#[derive(Debug, Clone)]
pub struct Chosen {
    /// Its backend.
    pub backend: Backend,
    /// Burn's handle.
    pub device: Device,
}

impl Chosen {
    /// The first device of `backend`. Without one: CUDA, ROCm, a GPU through wgpu, or else Flex.
    pub fn open(backend: Option<Backend>) -> Result<Self> {
        let Some(backend) = backend else {
            let gpus = [Backend::Cuda, Backend::Rocm, Backend::Wgpu];
            for backend in gpus {
                let Ok(Some(device)) = backend.first_device() else { continue };
                // A card that is refused is an error, where a slower device would hide it.
                check_device(&device)?;
                if is_gpu(&device) {
                    return Ok(Self { backend, device });
                }
            }
            return Self::open(Some(Backend::Flex));
        };
        let device = backend
            .first_device()?
            .with_context(|| format!("no {} device was found", backend.name()))?;
        check_device(&device)?;
        Ok(Self { backend, device })
    }

    /// The device that `FUSED_OPS_DEVICE` names, or the best one.
    pub fn from_env() -> Result<Self> {
        let Ok(name) = std::env::var("FUSED_OPS_DEVICE") else { return Self::open(None) };
        let backend = Backend::from_str(&name, true).ok();
        Self::open(Some(backend.with_context(|| {
            format!("FUSED_OPS_DEVICE is {name:?}, not flex, wgpu, cpu, cuda or rocm")
        })?))
    }

    /// Whether it is a card, and not a CPU or a software adapter.
    pub fn is_gpu(&self) -> bool {
        is_gpu(&self.device)
    }

    /// For a machine with an NVIDIA or AMD card whose backend is not among those `built`, which
    /// feature to add. `drivers` is where their drivers have their files, as `/dev` is on Linux.
    pub fn missing_feature(&self, drivers: &Path, built: &[Backend]) -> Option<String> {
        let vendor = self
            .device
            .identity()
            .and_then(|identity| identity.physical?.vendor)
            .map(|vendor| vendor.id());
        let makers =
            [("NVIDIA", 0x10DE, "nvidiactl", Backend::Cuda), ("AMD", 0x1002, "kfd", Backend::Rocm)];
        let lacking = makers.into_iter().find(|&(_, id, file, backend)| {
            (vendor == Some(id) || drivers.join(file).exists()) && !built.contains(&backend)
        });
        let (maker, .., backend) =
            lacking.filter(|_| !matches!(self.backend, Backend::Cuda | Backend::Rocm))?;
        Some(format!(
            "this machine has an {maker} GPU: for its full speed, build with `--features {}`",
            backend.name()
        ))
    }

    /// The name that the device gives itself.
    pub fn model(&self) -> String {
        self.device.identity().map_or_else(|| "CPU".to_owned(), |identity| identity.name)
    }
}

/// Whether `device` is a card. The stub driver says in its name when one is emulated.
pub fn is_gpu(device: &Device) -> bool {
    device.identity().is_some_and(|identity| {
        identity.physical.is_some() && !identity.name.ends_with("(emulated)")
    })
}

impl std::fmt::Display for Chosen {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.backend.name(), self.model())
    }
}

impl Backend {
    /// Also the name of its Cargo feature.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Enumerates first, since a device that is only named panics on use when it has no driver.
    fn first_device(self) -> Result<Option<Device>> {
        use burn::tensor::DeviceType;
        let first = |kind: DeviceType| Device::enumerate(kind).into_vec().into_iter().next();
        Ok(match self {
            #[cfg(feature = "flex")]
            Self::Flex => first(DeviceType::Flex),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => first(DeviceType::Wgpu)
                .map(|_| Device::wgpu(burn::tensor::DeviceKind::DefaultDevice)),
            #[cfg(feature = "cpu")]
            Self::Cpu => first(DeviceType::Cpu),
            #[cfg(feature = "cuda")]
            Self::Cuda => first(DeviceType::Cuda),
            #[cfg(feature = "rocm")]
            Self::Rocm => first(DeviceType::Rocm),
            #[allow(unreachable_patterns, reason = "reached only without some feature")]
            _ => bail!("this build has no {0} backend: add `--features {0}`", self.name()),
        })
    }
}
