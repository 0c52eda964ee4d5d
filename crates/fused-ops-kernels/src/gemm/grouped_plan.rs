use super::{Format, GemmPlan, ranking::Ranking};
use crate::common::{Hardware, KernelPlan, Refusal};
use std::fmt;

/// How a grouped GEMM is laid over the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GroupedPlan(pub GemmPlan);

/// What a [`GroupedPlan`] depends on.
#[derive(Debug, Clone, Copy)]
pub struct GroupedShape {
    /// Of the output, in all groups.
    pub rows: usize,
    /// The groups, and each one's outputs and inputs.
    pub weights: [usize; 3],
    /// What the operands hold.
    pub format: Format,
}

impl GroupedShape {
    /// The dense GEMM that has about as many tiles, and reads as many weights.
    fn dense(self) -> ([usize; 3], Format) {
        let [groups, outputs, inputs] = self.weights;
        let used = groups.min(self.rows).max(1);
        ([self.rows.div_ceil(used), outputs * used, inputs], self.format)
    }

    fn ranking(self, hardware: &Hardware) -> Ranking<'_> {
        Ranking::new(hardware, self.dense(), true)
    }
}

impl GroupedPlan {
    /// The rows of a tile.
    pub fn height(self) -> usize {
        self.0.tile()[0]
    }
}

impl KernelPlan for GroupedPlan {
    type Shape = GroupedShape;

    fn kernel_version(hardware: &Hardware) -> u32 {
        1 + u32::from(hardware.tensor_cores.wgmma)
    }

    fn legal(hardware: &Hardware, shape: GroupedShape) -> Vec<Self> {
        shape.ranking(hardware).plans().into_iter().map(Self).collect()
    }

    fn promising(hardware: &Hardware, shape: GroupedShape, _: &[Self]) -> Vec<Self> {
        shape.ranking(hardware).promising().into_iter().map(Self).collect()
    }

    fn best(
        hardware: &Hardware,
        shape: GroupedShape,
        cube_dim: Option<u32>,
    ) -> Result<Self, Refusal> {
        shape.ranking(hardware).best(cube_dim).map(Self)
    }

    fn validated(self, hardware: &Hardware, shape: GroupedShape) -> Result<Self, Refusal> {
        self.0.validated(hardware, shape.dense()).map(Self)
    }
}

impl fmt::Display for GroupedPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "grouped_{}", self.0)
    }
}
