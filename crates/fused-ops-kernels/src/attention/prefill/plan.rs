use super::{hopper::Hopper, tiles::Tiles};
use crate::{
    attention::AttentionPlan,
    common::{Half, Hardware, KernelPlan, Refusal},
};
use std::fmt;

/// With no more tokens than this, tiles would leave most of a device idle, as they are not split.
const FEW_TOKENS: usize = 8;

/// How attention over ragged queries is laid over the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PrefillPlan(pub(super) Kernel);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kernel {
    Hopper(Hopper),
    Tiles(Tiles),
    /// Decode attention's kernel, for any cache and device. It reads the keys again for each token.
    PerToken(AttentionPlan),
}

/// What a [`PrefillPlan`] depends on.
#[derive(Debug, Clone, Copy)]
pub struct PrefillShape {
    /// Of all sequences.
    pub tokens: usize,
    /// The columns of a head.
    pub head_size: usize,
    /// Those of a value, which are no more.
    pub value_size: usize,
    /// The queries' dtype, unless that is f32.
    pub half: Option<Half>,
    /// Of the cache.
    pub is_fp8: bool,
}

impl KernelPlan for PrefillPlan {
    type Shape = PrefillShape;

    fn legal(hardware: &Hardware, shape: PrefillShape) -> Vec<Self> {
        let (PrefillShape { head_size, value_size, half, .. }, cores) =
            (shape, hardware.tensor_cores);
        let has_hopper = cores.wgmma
            && !shape.is_fp8
            && matches!([head_size, value_size], [64, 64] | [128, 128]);
        let hopper = half
            .filter(|_| has_hopper)
            .map(|half| Kernel::Hopper(Hopper { head_size, half, box_rows: 0 }));
        let tiles = half
            .and_then(|half| Tiles::new(hardware, half, [head_size, value_size]))
            .map(Kernel::Tiles);
        let per_token = Kernel::PerToken(AttentionPlan::legal(hardware, ())[0]);
        let mut plans: Vec<Self> =
            hopper.into_iter().chain(tiles).chain([per_token]).map(Self).collect();
        if shape.tokens <= FEW_TOKENS {
            plans.rotate_right(1);
        }
        plans
    }

    fn best(
        hardware: &Hardware,
        shape: PrefillShape,
        cube_dim: Option<u32>,
    ) -> Result<Self, Refusal> {
        match cube_dim {
            None => Ok(Self::legal(hardware, shape)[0]),
            Some(_) => AttentionPlan::best(hardware, (), cube_dim).map(Kernel::PerToken).map(Self),
        }
    }

    fn validated(self, hardware: &Hardware, shape: PrefillShape) -> Result<Self, Refusal> {
        match self.0 {
            Kernel::PerToken(plan) => plan.validated(hardware, ()).map(|_| self),
            _ if Self::legal(hardware, shape).contains(&self) => Ok(self),
            _ => Err(Refusal::ForeignPlan(self.to_string())),
        }
    }

    fn batch_invariant(self) -> Self {
        match self.0 {
            Kernel::PerToken(plan) => Self(Kernel::PerToken(plan.unsplit())),
            _ => self,
        }
    }

    /// Which is fastest depends on lengths that a tuner cannot know.
    fn promising(hardware: &Hardware, shape: PrefillShape, _: &[Self]) -> Vec<Self> {
        vec![Self::legal(hardware, shape)[0]]
    }
}

impl fmt::Display for PrefillPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kernel::Hopper(plan) => write!(f, "prefill_hopper(cube_dim={})", plan.units()),
            Kernel::Tiles(plan) => write!(f, "prefill_tiles(cube_dim={})", plan.units()),
            Kernel::PerToken(plan) => plan.fmt(f),
        }
    }
}
