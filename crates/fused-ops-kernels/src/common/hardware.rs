//! The device properties that plans are made from.

use super::tensor_cores::TensorCores;
use cubecl::{features::Plane, ir::UIntKind, prelude::*};

/// Without plane ops, each reduction takes an element of shared memory for every unit.
const MAX_UNITS_WITHOUT_PLANES: u32 = 256;
/// Smaller cubes only waste a plane, and on lavapipe they would run into its cap on a unit's loop
/// iterations, which ends loops silently.
const MIN_UNITS: u32 = 32;

/// What a plan needs to know of a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hardware {
    /// The narrowest plane that a kernel may meet, or 1 without plane ops.
    pub lanes: u32,
    /// The most units in a cube.
    pub max_units: u32,
    /// The streaming multiprocessors (SMs), compute units or CPU cores.
    pub processors: u32,
    /// The most elements in a vector.
    pub max_vector: usize,
    /// Whether kernels can compute with 64-bit integers.
    pub has_u64: bool,
    /// Whether kernels can index past 2^32 elements.
    pub has_wide_addresses: bool,
    /// The largest buffer that the device allocates and binds.
    pub buffer_bytes: u64,
    /// The most shared memory in a cube.
    pub shared_bytes: usize,
    /// The tensor core instructions that kernels can use.
    pub tensor_cores: TensorCores,
}

/// The units of a cube, and how many of them exchange values by plane ops.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CubeShape {
    /// The cube dimension.
    pub units: u32,
    /// A power of two that divides `units`, and is no wider than the device's planes.
    pub lanes: u32,
}

/// Why a device cannot run a call.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error(
        "wanted a cube dimension from {least} to {any}, or a multiple of {lanes} up to {most}, found {found}"
    )]
    CubeDim { found: u32, least: u32, any: u32, lanes: u32, most: u32 },
    #[error("wanted a cube dimension of {known:?}, found {found}")]
    UnplannedCubeDim { found: u32, known: Vec<usize> },
    #[error("wanted a plan made for this op, shape and device, found {0}")]
    ForeignPlan(String),
    #[error("wanted a device with 64-bit integers in kernels, found one without")]
    NoU64,
    #[error("wanted fewer than 2^32 elements, which this device can address, found {0}")]
    Unaddressable(usize),
    #[error("wanted a buffer of at most {most} bytes, the device's limit, found {found}")]
    TooLarge { found: u64, most: u64 },
    #[error("wanted at most {most} columns, found {found}")]
    TooWide { found: usize, most: usize },
}

impl Hardware {
    /// Reads a client's properties.
    pub fn of(client: &Client) -> Self {
        let properties = client.properties();
        let hardware = &properties.hardware;
        // wgpu hides the plane ops of software adapters, which still report their one true width.
        let has_planes = client.features().plane.contains(Plane::Ops)
            || hardware.plane_size_min == hardware.plane_size_max;
        let processors = hardware.num_streaming_multiprocessors;
        Self {
            lanes: if has_planes { hardware.plane_size_min.max(1) } else { 1 },
            max_units: hardware.max_units_per_cube.min(hardware.max_cube_dim.0),
            // wgpu does not say, so assume a mid-range card.
            processors: processors.or(hardware.num_cpu_cores).unwrap_or(32),
            max_vector: hardware.max_vector_size,
            has_u64: properties.supports_type(ElemType::UInt(UIntKind::U64)),
            has_wide_addresses: properties.supports_address(AddressType::U64),
            buffer_bytes: properties.memory.max_page_size,
            shared_bytes: hardware.max_shared_memory_size,
            tensor_cores: TensorCores::of(properties),
        }
    }

    /// The shape of a cube of exactly `units`.
    pub fn cube_shape(&self, units: u32) -> Result<CubeShape, Refusal> {
        let any = self.max_units.min(MAX_UNITS_WITHOUT_PLANES);
        let (least, most) = (self.least_units(), self.most_units());
        if (least..=most).contains(&units) && units.is_multiple_of(self.lanes) {
            Ok(CubeShape { units, lanes: self.lanes })
        } else if (least..=any).contains(&units) {
            Ok(CubeShape { units, lanes: 1 })
        } else {
            Err(Refusal::CubeDim { found: units, least, any, lanes: self.lanes, most })
        }
    }

    /// The legal cube of whole planes nearest to `units`, rounded up to a power of two.
    pub fn cube_shape_near(&self, units: usize) -> CubeShape {
        let most = 1 << self.most_units().ilog2();
        let units = units.next_power_of_two().min(most) as u32;
        CubeShape { units: units.max(self.lanes).max(self.least_units()), lanes: self.lanes }
    }

    /// The index type for buffers of up to `elements`.
    pub fn addresses(&self, elements: usize) -> Result<AddressType, Refusal> {
        // The margin covers the positions that kernels compute past the end of a row.
        if elements < u32::MAX as usize - (1 << 24) {
            Ok(AddressType::U32)
        } else if self.has_wide_addresses {
            Ok(AddressType::U64)
        } else {
            Err(Refusal::Unaddressable(elements))
        }
    }

    /// Checks that the device can hold and index one buffer of `elements`, of `size` bytes each.
    pub fn holds(&self, elements: usize, size: usize) -> Result<(), Refusal> {
        let (found, most) = ((elements as u64).saturating_mul(size as u64), self.buffer_bytes);
        if found > most {
            return Err(Refusal::TooLarge { found, most });
        }
        self.addresses(elements).map(drop)
    }

    fn least_units(&self) -> u32 {
        if self.max_units < MIN_UNITS { 1 } else { MIN_UNITS }
    }

    fn most_units(&self) -> u32 {
        self.max_units.min(MAX_UNITS_WITHOUT_PLANES * self.lanes).min(1024)
    }
}

impl CubeShape {
    pub(crate) fn dim(self) -> CubeDim {
        CubeDim::new_1d(self.units)
    }

    pub(crate) fn planes(self) -> u32 {
        self.units / self.lanes
    }
}

#[cfg(test)]
impl Hardware {
    /// A device for each kind of plane: NVIDIA, AMD's data-centre cards, software and none.
    pub(crate) fn samples() -> [Self; 4] {
        [(32, 1024, 132), (64, 1024, 304), (8, 1024, 32), (1, 2, 2)].map(
            |(lanes, max_units, processors)| Self {
                lanes,
                max_units,
                processors,
                max_vector: 8,
                has_u64: true,
                has_wide_addresses: lanes != 8,
                buffer_bytes: if lanes == 8 { 1 << 27 } else { 1 << 35 },
                shared_bytes: if lanes == 32 { 227 << 10 } else { 64 << 10 },
                tensor_cores: TensorCores {
                    wmma: lanes >= 32,
                    wmma_bf16: lanes >= 32,
                    mma: match lanes {
                        32 => Some(super::Mma::Sync { converts: true }),
                        64 => Some(super::Mma::MfmaFnuz),
                        _ => None,
                    },
                    large_accumulators: true,
                    fp8: lanes == 32,
                    wgmma: lanes == 32,
                    tensor_maps: lanes == 32,
                },
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cube_is_whole_planes_or_uses_none() {
        let [_, amd, ..] = Hardware::samples();
        assert_eq!(amd.cube_shape(192), Ok(CubeShape { units: 192, lanes: 64 }));
        assert_eq!(amd.cube_shape(32), Ok(CubeShape { units: 32, lanes: 1 }));
        for units in [0, 8, 300, 2048] {
            assert!(matches!(amd.cube_shape(units), Err(Refusal::CubeDim { .. })));
        }
    }

    #[test]
    fn a_buffer_is_limited_by_its_bytes() {
        let [_, _, software, _] = Hardware::samples();
        assert_eq!(software.holds(1 << 26, 2), Ok(()));
        assert_eq!(
            software.holds(1 << 26, 4),
            Err(Refusal::TooLarge { found: 1 << 28, most: 1 << 27 })
        );
    }

    #[test]
    fn offsets_past_32_bits_are_widened_or_refused() {
        let [nvidia, _, software, _] = Hardware::samples();
        assert_eq!(nvidia.addresses(1 << 31), Ok(AddressType::U32));
        assert_eq!(nvidia.addresses(1 << 32), Ok(AddressType::U64));
        assert_eq!(software.addresses(1 << 32), Err(Refusal::Unaddressable(1 << 32)));
    }
}
