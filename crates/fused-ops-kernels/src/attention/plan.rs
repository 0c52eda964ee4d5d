use crate::{Hardware, Refusal, Team};
use std::fmt;

/// The most query heads, which with their splits must fit one side of a grid.
pub const MAX_HEADS: usize = 1024;
/// A stream keeps a whole head in registers.
pub const MAX_HEAD_SIZE: usize = 1024;
const MAX_SPLITS: usize = 63;
/// The values of queries that a unit holds. It holds as many sums.
const MOST_HELD_VALUES: usize = 64;

/// How attention is laid over the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttentionPlan {
    team: Team,
    /// The tokens that a stream loads at once.
    depth: usize,
    /// Sequences are split until there are this many cubes for each processor.
    fill: usize,
}

/// What a kernel is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Geometry {
    pub units: usize,
    pub depth: usize,
    /// Of a stream.
    pub lanes: usize,
    /// In a head.
    pub vectors: usize,
    /// The query heads of a cube.
    pub heads: usize,
    /// Whether FP8 is widened by the device's own instruction.
    pub converts: bool,
}

impl Geometry {
    pub fn streams(self) -> usize {
        self.units / self.lanes
    }

    /// The vectors of a head that a lane has.
    pub fn turns(self) -> usize {
        self.vectors.div_ceil(self.lanes)
    }

    /// The vectors of keys that a lane loads at once. It loads as many of values.
    pub fn cells(self) -> usize {
        self.depth * self.turns()
    }

    /// The heads whose scores are dealt out among as many neighbouring lanes.
    pub fn hand(self) -> usize {
        self.lanes.min(1 << self.heads.trailing_zeros())
    }

    /// The heads that a lane scores.
    pub fn hands(self) -> usize {
        self.heads / self.hand()
    }

    /// The tokens that a cube takes at once.
    pub fn stride(self) -> usize {
        self.streams() * self.depth
    }
}

impl AttentionPlan {
    /// The legal plans, best guess first.
    pub fn legal(hardware: &Hardware) -> Vec<Self> {
        let mut plans = Vec::new();
        for (units, depth) in SHAPES {
            for fill in FILLS {
                let plan = Self { team: hardware.team_near(units), depth, fill };
                if !plans.contains(&plan) {
                    plans.push(plan);
                }
            }
        }
        plans
    }

    /// The best guess, at the given cube dimension if there is one.
    pub fn best(hardware: &Hardware, cube_dim: Option<u32>) -> Result<Self, Refusal> {
        let (units, depth) = SHAPES[0];
        let team = cube_dim.map_or(Ok(hardware.team_near(units)), |units| hardware.team(units))?;
        Ok(Self { team, depth, fill: FILLS[0] })
    }

    /// This plan, if the device can run it.
    pub fn validated(self, hardware: &Hardware) -> Result<Self, Refusal> {
        if hardware.team(self.team.units)? == self.team {
            Ok(self)
        } else {
            Err(Refusal::ForeignPlan(self.to_string()))
        }
    }

    /// Whether the two differ only in what a launch is told at run time.
    pub fn shares_kernels(self, other: Self) -> bool {
        Self { fill: other.fill, ..self } == other
    }

    /// For `group` query heads to a key head, each `vectors` of `vector` values.
    pub(super) fn geometry(
        self,
        hardware: &Hardware,
        group: usize,
        [vectors, vector]: [usize; 2],
    ) -> Geometry {
        let units = self.team.units as usize;
        let lanes = vectors.next_power_of_two().min(self.team.lanes as usize);
        let values = vectors.div_ceil(lanes) * vector;
        let shared_bytes = (units * vector + 2 * units / lanes) * size_of::<f32>();
        let most = (MOST_HELD_VALUES / values).min(hardware.shared_bytes / shared_bytes).min(8);
        let heads = (1..=most).rev().find(|&heads| group.is_multiple_of(heads)).unwrap_or(1);
        let depth = if values > MOST_HELD_VALUES / 4 { 1 } else { self.depth };
        Geometry { units, depth, lanes, vectors, heads, converts: hardware.matrices.fp8 }
    }

    /// The parts of each sequence, when there would be `cubes` without any, of `strides` at most.
    pub(super) fn splits(self, hardware: &Hardware, cubes: usize, strides: usize) -> usize {
        (hardware.processors as usize * self.fill / cubes).min(strides).clamp(1, MAX_SPLITS)
    }
}

/// Units and depth.
const SHAPES: [(usize, usize); 3] = [(128, 4), (64, 4), (256, 2)];
const FILLS: [usize; 3] = [4, 2, 8];

impl fmt::Display for AttentionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { team, depth, fill } = self;
        write!(f, "attention(cube_dim={}, depth={depth}, fill={fill})", team.units)
    }
}
