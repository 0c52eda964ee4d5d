//! Which matrix instructions a device has, and its compiler accepts.

use super::mma::{Half, Mma};
use cubecl::{
    features::MmaConfig,
    ir::{DeviceProperties, ElemType, FloatKind},
};

/// The compute capability that brought instructions on FP8.
pub(crate) const FP8_CAPABILITY: u32 = 89;
/// A cube's shared memory on every CDNA chip before the fourth.
const CDNA_3_SHARED_BYTES: usize = 64 << 10;

/// The tensor core (on AMD, matrix core) instructions of a device and its compiler. All accumulate
/// in f32.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TensorCores {
    /// WMMA (CubeCL's `cmma`), on opaque 16×16×16 fragments of f16.
    pub wmma: bool,
    /// The same on bf16.
    pub wmma_bf16: bool,
    /// The fastest instruction whose fragments have a known layout in registers.
    pub mma: Option<Mma>,
    /// Whether a lane can keep 128 accumulators of `mma.sync`. On Ada, and from Blackwell on, they spill.
    pub large_accumulators: bool,
    /// NVIDIA's instructions that convert and multiply e4m3, which came with Ada.
    pub fp8: bool,
    /// `wgmma`, with TMA bulk copies and clusters.
    pub wgmma: bool,
    /// Whether a kernel can make its own tensor maps for those copies.
    pub tensor_maps: bool,
}

impl TensorCores {
    pub(crate) fn of(properties: &DeviceProperties) -> Self {
        let (features, hardware) = (&properties.features, &properties.hardware);
        let config = |kind: FloatKind, [m, n, k]: [u32; 3]| {
            let (operand, cd_type) = (ElemType::Float(kind), ElemType::Float(FloatKind::F32));
            MmaConfig { a_type: operand, b_type: operand, cd_type, m, n, k }
        };
        let (lanes, matmul) = (hardware.plane_size_min, &features.matmul);
        let fingerprint = &properties.identity.fingerprint;
        let capability = ptx_capability(properties);
        let fp8 = capability.is_some_and(|capability| capability >= FP8_CAPABILITY);
        let has_mma_sync = lanes == 32 && matmul.mma.contains(&config(FloatKind::F16, [16, 8, 16]));
        let has_wmma = |kind: FloatKind| {
            lanes == hardware.plane_size_max
                && !lacks_tensor_cores(fingerprint)
                && matmul.cmma.contains(&config(kind, [16, 16, 16]))
        };
        Self {
            wmma: has_wmma(FloatKind::F16),
            wmma_bf16: has_wmma(FloatKind::BF16),
            mma: match has_mma_sync {
                true if capability.is_some_and(multiplies_fp8_in_registers) => Some(Mma::SyncFp8),
                true => Some(Mma::Sync { converts: fp8 }),
                false => amd_instruction(fingerprint, hardware.max_shared_memory_size)
                    .filter(|_| lowers_intrinsics()),
            },
            large_accumulators: capability
                .is_none_or(|capability| capability < 100 && capability != 89),
            fp8,
            wgmma: capability == Some(90),
            tensor_maps: capability == Some(90) && assembles_tensor_maps(),
        }
    }

    /// Whether its instructions take subnormals for zeros, as MI200's do. Those of f16 are not too small
    /// to matter.
    pub(crate) fn flushes_f16(self) -> bool {
        self.mma == Some(Mma::MfmaF16)
    }

    /// The [`Mma`] on such floats.
    pub(crate) fn on(self, half: Half) -> Option<Mma> {
        let mma = self.mma.filter(|_| half == Half::Bf16 || !self.flushes_f16())?;
        Some(Mma::Halves(mma.family(), half))
    }

    /// Each [`Mma`] that it has for FP8, fastest first.
    pub(crate) fn instructions(self) -> impl Iterator<Item = Mma> {
        let slow_fp8 = (self.fp8 && self.mma != Some(Mma::SyncFp8)).then_some(Mma::SyncFp8);
        std::iter::successors(self.mma, |mma| mma.fallback()).chain(slow_fp8)
    }
}

/// The compute capability of a device that takes inline PTX. No property of CubeCL's describes what
/// that can reach.
pub(crate) fn ptx_capability(properties: &DeviceProperties) -> Option<u32> {
    let digits = properties.identity.fingerprint.strip_prefix("ptx_sm")?;
    digits.parse().ok().filter(|_| cfg!(feature = "cuda"))
}

/// Before CUDA 12.5, the driver's assembler took a tensor map's strides in other units.
#[cfg(feature = "cuda")]
fn assembles_tensor_maps() -> bool {
    static ASSEMBLES: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let mut version = 0;
        // SAFETY: it writes one integer.
        let asked = unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) };
        asked.result().is_ok() && version >= 12_050
    });
    *ASSEMBLES
}

#[cfg(not(feature = "cuda"))]
fn assembles_tensor_maps() -> bool {
    false
}

/// Ada and consumer Blackwell. Elsewhere the assembler makes `mma.sync` on FP8 out of conversions and
/// the f16 instruction, which repeats a fragment's conversions each time that it is used.
fn multiplies_fp8_in_registers(capability: u32) -> bool {
    matches!(capability, 89 | 120 | 121)
}

/// Under HIPRTC, CubeCL offers WMMA on RDNA 2, which has no tensor cores.
fn lacks_tensor_cores(fingerprint: &str) -> bool {
    fingerprint.starts_with("hip-kernel_gfx10")
}

/// No property of CubeCL's describes these, so they go by the chip's name.
fn amd_instruction(fingerprint: &str, shared_bytes: usize) -> Option<Mma> {
    match fingerprint.strip_prefix("hip-kernel_")?.split(':').next()? {
        "gfx942" if shared_bytes <= CDNA_3_SHARED_BYTES => Some(Mma::MfmaFnuz),
        // `HSA_OVERRIDE_GFX_VERSION` can give that name to a later chip, whose FP8 is of the other kind.
        "gfx90a" | "gfx942" => Some(Mma::MfmaF16),
        "gfx950" => Some(Mma::MfmaFp8),
        "gfx1200" | "gfx1201" => Some(Mma::WmmaFp8),
        _ => None,
    }
}

/// Any crate of the application can switch the compiler to HIPRTC, so CubeCL is asked.
#[cfg(feature = "rocm")]
fn lowers_intrinsics() -> bool {
    use cubecl::hip::compiler::HipBackend;
    HipBackend::default() == HipBackend::Llvm
}

#[cfg(not(feature = "rocm"))]
fn lowers_intrinsics() -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_amd_chips_from_rdna_3_and_cdna_have_tensor_cores() {
        let lacks = |chip: &str| lacks_tensor_cores(&format!("hip-kernel_{chip}"));
        assert!(["gfx1010", "gfx1030", "gfx1036:xnack-"].into_iter().all(lacks));
        assert!(!["gfx90a", "gfx942:sramecc+:xnack-", "gfx1100", "gfx1201"].into_iter().any(lacks));
    }

    #[test]
    fn an_amd_chip_gets_only_its_own_kind_of_fp8() {
        for (chip, shared_kib, want) in [
            ("gfx90a:sramecc+:xnack-", 64, Some(Mma::MfmaF16)),
            ("gfx942:sramecc+:xnack-", 64, Some(Mma::MfmaFnuz)),
            ("gfx942:sramecc+:xnack-", 160, Some(Mma::MfmaF16)),
            ("gfx950:sramecc+:xnack-", 160, Some(Mma::MfmaFp8)),
            ("gfx1201", 64, Some(Mma::WmmaFp8)),
            ("gfx1100", 64, None),
            ("gfx1250", 320, None),
        ] {
            assert_eq!(
                amd_instruction(&format!("hip-kernel_{chip}"), shared_kib << 10),
                want,
                "{chip}"
            );
        }
    }
}
