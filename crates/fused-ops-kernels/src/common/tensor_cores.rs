//! Which matrix instructions a device has, and its compiler accepts.

use super::mma::Mma;
use cubecl::{
    features::MmaConfig,
    ir::{DeviceProperties, ElemType, FloatKind},
};

/// A cube's shared memory on every CDNA chip before the fourth.
const CDNA_3_SHARED_BYTES: usize = 64 << 10;

/// The tensor core (on AMD, matrix core) instructions of a device and its compiler. All accumulate
/// in f32.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TensorCores {
    /// WMMA (CubeCL's `cmma`), on opaque 16×16×16 fragments of f16.
    pub wmma: bool,
    /// The fastest instruction whose fragments have a known layout in registers.
    pub mma: Option<Mma>,
    /// Whether a lane can keep 128 accumulators of `mma.sync`. From Blackwell on, they spill.
    pub large_accumulators: bool,
    /// NVIDIA's instructions that convert and multiply e4m3, which came with Ada.
    pub fp8: bool,
    /// `wgmma`, with TMA bulk copies and clusters.
    pub wgmma: bool,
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
        let capability =
            fingerprint.strip_prefix("ptx_sm").and_then(|digits| digits.parse::<u32>().ok());
        // No property of CubeCL's describes what inline PTX can reach.
        let with_ptx = capability.filter(|_| cfg!(feature = "cuda"));
        let fp8 = with_ptx.is_some_and(|capability| capability >= 89);
        let has_mma_sync = lanes == 32 && matmul.mma.contains(&config(FloatKind::F16, [16, 8, 16]));
        Self {
            wmma: lanes == hardware.plane_size_max
                && !lacks_tensor_cores(fingerprint)
                && matmul.cmma.contains(&config(FloatKind::F16, [16, 16, 16])),
            mma: match has_mma_sync {
                true if with_ptx.is_some_and(multiplies_fp8_in_registers) => Some(Mma::SyncFp8),
                true => Some(Mma::Sync { converts: fp8 }),
                false => amd_instruction(fingerprint, hardware.max_shared_memory_size)
                    .filter(|_| lowers_intrinsics()),
            },
            large_accumulators: capability.is_none_or(|capability| capability < 100),
            fp8,
            wgmma: with_ptx == Some(90),
        }
    }

    /// Each [`Mma`] that it has, fastest first.
    pub(crate) fn instructions(self) -> impl Iterator<Item = Mma> {
        let slow_fp8 = (self.fp8 && self.mma != Some(Mma::SyncFp8)).then_some(Mma::SyncFp8);
        std::iter::successors(self.mma, |mma| mma.fallback()).chain(slow_fp8)
    }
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
