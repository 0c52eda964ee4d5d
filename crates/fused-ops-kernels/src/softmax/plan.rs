use crate::common::{CubeShape, Hardware, KernelPlan, Refusal};
use std::fmt;

/// Keeps column numbers, with a tile's overhang, inside 32 bits.
pub(super) const MAX_WIDTH: usize = 1 << 30;
/// More values than this would spill from the 64 registers that a unit of a full cube has.
const MAX_VALUES_PER_UNIT: u32 = 32;
/// A unit loads whole 16-byte vectors of the narrowest dtype.
const MIN_VALUES_PER_UNIT: u32 = 8;
/// Enough shared memory for a cube's reductions.
const REDUCTION_BYTES: usize = 1024;
/// Below this width a second launch costs more than it saves.
const MIN_SPLIT_WIDTH: usize = 16_384;

/// How a softmax is laid over the device. A cube reads its part of a row a tile at a time, and
/// keeps the last tile in registers, so a row of one tile is read once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SoftmaxPlan {
    pub(super) cube: CubeShape,
    /// The values in a unit's registers.
    pub(super) values_per_unit: u32,
    /// The most cubes for a row. More than one takes a second launch.
    pub(super) splits: u32,
}

impl KernelPlan for SoftmaxPlan {
    /// Rows and their width.
    type Shape = [usize; 2];

    fn legal(hardware: &Hardware, [rows, width]: [usize; 2]) -> Vec<Self> {
        let mut plans = vec![Self::guess(hardware, rows, width, None)];
        for cube in [256, 512, 1024].map(|units| hardware.cube_shape_near(units.min(width))) {
            for values_per_unit in [MIN_VALUES_PER_UNIT, 16, MAX_VALUES_PER_UNIT] {
                for splits in [1, 4, 128] {
                    let plan = Self { cube, values_per_unit, splits }.trimmed(width);
                    if !plans.contains(&plan) {
                        plans.push(plan);
                    }
                }
            }
        }
        plans
    }

    fn best(
        hardware: &Hardware,
        [rows, width]: [usize; 2],
        cube_dim: Option<u32>,
    ) -> Result<Self, Refusal> {
        let cube = cube_dim.map(|units| hardware.cube_shape(units)).transpose()?;
        Self::guess(hardware, rows, width, cube).validated(hardware, [rows, width])
    }

    fn validated(self, hardware: &Hardware, [_, width]: [usize; 2]) -> Result<Self, Refusal> {
        if width > MAX_WIDTH {
            Err(Refusal::TooWide { found: width, most: MAX_WIDTH })
        } else if hardware.cube_shape(self.cube.units)? != self.cube {
            Err(Refusal::ForeignPlan(self.to_string()))
        } else {
            Ok(self)
        }
    }

    /// Plans that differ only in run-time arguments share a kernel.
    fn is_cheap_beside(self, guess: Self) -> bool {
        (self.cube, self.values_per_unit, self.splits > 1)
            == (guess.cube, guess.values_per_unit, guess.splits > 1)
    }
}

impl SoftmaxPlan {
    /// The tiles that one cube reads, and the cubes that a row then needs.
    pub(super) fn division(self, width: usize) -> (usize, usize) {
        let tiles = width.div_ceil((self.cube.units * self.values_per_unit) as usize).max(1);
        let tiles_per_cube = tiles.div_ceil(self.splits as usize);
        (tiles_per_cube, tiles.div_ceil(tiles_per_cube))
    }

    /// Those that fit in shared memory beside the reductions, of values of `size` bytes. Only the largest cube
    /// has a processor to itself, and so may take it all.
    pub(super) fn stashed_tiles(self, hardware: &Hardware, width: usize, size: usize) -> usize {
        let (tiles, cubes) = self.division(width);
        if !hardware.tensor_cores.wgmma || cubes > 1 || self.cube.units < hardware.max_units {
            return 0;
        }
        let tile_bytes = (self.cube.units * self.values_per_unit) as usize * size;
        (tiles - 1).min((hardware.shared_bytes - REDUCTION_BYTES) / tile_bytes)
    }

    fn guess(hardware: &Hardware, rows: usize, width: usize, cube: Option<CubeShape>) -> Self {
        let fills_device = rows * 2 > hardware.processors as usize;
        let plan = if fills_device || width < MIN_SPLIT_WIDTH {
            let cube = cube.unwrap_or_else(|| hardware.cube_shape_near(width.div_ceil(16)));
            let values_per_unit = width.div_ceil(cube.units as usize).next_power_of_two() as u32;
            Self {
                cube,
                values_per_unit: values_per_unit.clamp(MIN_VALUES_PER_UNIT, MAX_VALUES_PER_UNIT),
                splits: 1,
            }
        } else {
            let values_per_unit = if rows * width < 1 << 20 { MIN_VALUES_PER_UNIT } else { 16 };
            Self {
                cube: cube.unwrap_or_else(|| hardware.cube_shape_near(256)),
                values_per_unit,
                splits: 128,
            }
        };
        plan.trimmed(width)
    }

    fn trimmed(self, width: usize) -> Self {
        Self { splits: self.division(width).1 as u32, ..self }
    }
}

impl fmt::Display for SoftmaxPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cube, values_per_unit, splits } = self;
        write!(f, "softmax(cube_dim={}, held={values_per_unit}, splits={splits})", cube.units)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_plan_is_valid_and_covers_the_row() {
        for hardware in Hardware::samples() {
            for shape @ [_, width] in [[1, 1], [3, 1000], [1, 151_936], [512, 2_621_440]] {
                for plan in SoftmaxPlan::legal(&hardware, shape) {
                    assert_eq!(plan.validated(&hardware, shape), Ok(plan));
                    let (tiles, cubes) = plan.division(width);
                    let span = tiles * (plan.cube.units * plan.values_per_unit) as usize;
                    assert!(cubes * span >= width && (cubes - 1) * span < width, "{plan}");
                }
            }
        }
    }

    #[test]
    fn a_full_batch_reads_32768_columns_once_and_a_small_one_is_split() {
        for hardware in &Hardware::samples()[..2] {
            let best = |shape| SoftmaxPlan::best(hardware, shape, None).unwrap();
            assert_eq!(best([512, 32_768]).division(32_768), (1, 1));
            assert!(best([1, 128_256]).splits > 16);
        }
    }
}
