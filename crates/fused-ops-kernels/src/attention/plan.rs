use super::{
    geometry::{Geometry, TILE},
    split::MOST_SPLIT_QUERIES,
};
use crate::common::{
    CubeShape, Half, Hardware, KernelPlan, Mma, Refusal, fp8::WORD, view::VECTOR_BYTES,
};
use std::fmt;

/// The most query heads.
pub const MAX_HEADS: usize = 1024;
/// A lane group keeps a whole head in registers.
pub const MAX_HEAD_SIZE: usize = 1024;
/// Of a query, on average.
const MAX_SPLITS: usize = 63;
/// Where there are cubes enough without splitting, a range of this many tokens is too short to hold the
/// others up by much more than a second launch would.
const SHORT_TOKENS: usize = 2048;
/// Where a query's own length decides: the tokens of a range, until there are this many ranges.
const FIXED_TOKENS: usize = 256;
const MOST_FIXED_SPLITS: usize = 16;
/// The query values in a unit's registers. It holds as many accumulators.
const MOST_REGISTER_VALUES: usize = 64;
/// On tensor cores, the most that a plane's head tiles times the head size may be.
const MOST_REGISTER_COLUMNS: usize = 256;
/// Those that a cube of the merge has in its lanes. Once such cubes fill the device, more lanes only scatter its loads.
const MERGED_VALUES: usize = 1024;

/// How attention is laid over the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttentionPlan {
    cube: CubeShape,
    /// The tokens that a lane group loads at once in the SIMT kernel.
    depth: usize,
    split_k: SplitK,
}

/// What decides a query's KV ranges.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum SplitK {
    /// The batch is split until there are this many cubes for each processor.
    Fill(usize),
    /// Its own length alone.
    Fixed,
    Never,
}

impl KernelPlan for AttentionPlan {
    /// Nothing, as the launch chooses the split-K factor.
    type Shape = ();

    fn kernel_version(hardware: &Hardware) -> u32 {
        if instruction(hardware).is_some() { 2 } else { 1 }
    }

    fn legal(hardware: &Hardware, (): ()) -> Vec<Self> {
        let mut plans = Vec::new();
        for (units, depth) in SHAPES {
            for fill in FILLS {
                let plan = Self {
                    cube: hardware.cube_shape_near(units),
                    depth,
                    split_k: SplitK::Fill(fill),
                };
                if !plans.contains(&plan) {
                    plans.push(plan);
                }
            }
        }
        plans
    }

    fn best(hardware: &Hardware, (): (), cube_dim: Option<u32>) -> Result<Self, Refusal> {
        let (units, depth) = SHAPES[0];
        let cube = cube_dim
            .map_or(Ok(hardware.cube_shape_near(units)), |units| hardware.cube_shape(units))?;
        Ok(Self { cube, depth, split_k: SplitK::Fill(FILLS[0]) })
    }

    fn validated(self, hardware: &Hardware, (): ()) -> Result<Self, Refusal> {
        if hardware.cube_shape(self.cube.units)? == self.cube {
            Ok(self)
        } else {
            Err(Refusal::ForeignPlan(self.to_string()))
        }
    }

    fn batch_invariant(self) -> Self {
        Self { split_k: SplitK::Fixed, ..self }
    }

    /// Plans that differ only in run-time arguments share a kernel.
    fn is_cheap_beside(self, guess: Self) -> bool {
        Self { split_k: guess.split_k, ..self } == guess
    }
}

/// What [`Splitting`](super::split::Splitting) is given.
pub(super) struct Splits {
    pub ranges: usize,
    pub least: usize,
    pub most_fixed: usize,
    /// The lanes that merge the ranges of one vector.
    pub merge_lanes: u32,
}

impl AttentionPlan {
    /// With one KV range for each query.
    pub(super) fn unsplit(self) -> Self {
        Self { split_k: SplitK::Never, ..self }
    }

    /// For the SIMT kernel, with `group` query heads to a KV head, each `vectors` of `vector`
    /// values.
    pub(super) fn geometry(
        self,
        hardware: &Hardware,
        group: usize,
        [vectors, vector]: [usize; 2],
    ) -> Geometry {
        let units = self.cube.units as usize;
        let lanes = vectors.next_power_of_two().min(self.cube.lanes as usize);
        let values = vectors.div_ceil(lanes) * vector;
        let shared_bytes = (units * vector + 2 * units / lanes) * size_of::<f32>();
        let most = (MOST_REGISTER_VALUES / values).min(hardware.shared_bytes / shared_bytes).min(8);
        let heads = (1..=most).rev().find(|&heads| group.is_multiple_of(heads)).unwrap_or(1);
        let depth = if values > MOST_REGISTER_VALUES / 4 { 1 } else { self.depth };
        let converts = hardware.tensor_cores.fp8;
        Geometry {
            mma: None,
            units,
            depth,
            lanes,
            plane_lanes: self.cube.lanes,
            vectors,
            value_vectors: vectors,
            vectors_per_load: 1,
            heads,
            converts,
        }
    }

    /// In vectors of four values, if the tensor cores can take such heads. The cache holds `half`, or
    /// else FP8.
    pub(super) fn tensor_core_geometry(
        self,
        hardware: &Hardware,
        group: usize,
        head_size: usize,
        half: Option<Half>,
    ) -> Option<Geometry> {
        let (mma, vector_bytes) = match half {
            Some(half) => (hardware.tensor_cores.on(half).filter(|mma| mma.is_nvidia())?, 2 * WORD),
            None => (instruction(hardware)?, WORD),
        };
        // A lane of each line shares a value, in whole words.
        let (lanes, lines) = (mma.lanes(), mma.columns());
        let fits = self.cube.lanes as usize == lanes && head_size.is_multiple_of(lines * WORD);
        // Wider tiles take more registers, so half the planes load as much at once.
        let planes = (self.cube.planes() as usize * WORD).div_ceil(vector_bytes);
        let (units, vectors) = (planes * lanes, head_size / WORD);
        let shared_bytes = planes * (head_size + 2) * size_of::<f32>();
        let head_tiles =
            (MOST_REGISTER_COLUMNS / head_size).min(if mma.is_nvidia() { 2 } else { 1 });
        let most =
            (head_tiles * Geometry::mma_heads(mma)).min(hardware.shared_bytes / shared_bytes);
        let heads = (1..=most).rev().find(|&heads| fits && group.is_multiple_of(heads))?;
        Some(Geometry {
            mma: Some(mma),
            units,
            depth: TILE,
            lanes,
            plane_lanes: self.cube.lanes,
            vectors,
            value_vectors: vectors,
            vectors_per_load: (VECTOR_BYTES / vector_bytes)
                .min(1 << (vectors / lines).trailing_zeros()),
            heads,
            converts: hardware.tensor_cores.fp8,
        })
    }

    /// For `tokens` queries that each take `cubes` cubes a range, give so many `values`, and see up to `visible`
    /// tokens, a `stride` at a time.
    pub(super) fn splits(
        self,
        hardware: &Hardware,
        [tokens, cubes, values]: [usize; 3],
        visible: usize,
        stride: usize,
    ) -> Splits {
        let strides = visible.div_ceil(stride);
        let SplitK::Fill(fill) = self.split_k else {
            let most_fixed = if self.split_k == SplitK::Fixed { MOST_FIXED_SPLITS } else { 1 };
            let least = FIXED_TOKENS.div_ceil(stride);
            let ranges = tokens * (strides.div_ceil(least).clamp(1, most_fixed) - 1);
            return Splits { ranges, least, most_fixed, merge_lanes: 4 };
        };
        let each = |tokens: usize| {
            (hardware.processors as usize * fill / (tokens * cubes))
                .min(strides)
                .clamp(1, MAX_SPLITS)
        };
        let least = if each(tokens) > 1 { 1 } else { SHORT_TOKENS.div_ceil(stride) };
        let splits = strides > least && tokens <= MOST_SPLIT_QUERIES;
        let ranges = if splits { tokens * each(tokens) } else { 0 };
        // By the rows that warm-up has compiled for.
        let rows = tokens.next_power_of_two();
        // The lanes that give each processor so many `cubes`.
        let filling = |cubes: usize, most: usize| {
            let room =
                hardware.processors as usize * MERGED_VALUES * cubes / (rows * values).max(1);
            1 << room.clamp(1, most).ilog2()
        };
        let merge_lanes = match each(rows) {
            // With one range each on average, only a sequence far longer than the others is split.
            1 => 4,
            2..=4 => 1,
            // With so few, a lane's latency counts for more.
            5..=16 => filling(8, 8),
            _ => filling(1, 16),
        };
        Splits { ranges, least, most_fixed: 0, merge_lanes }
    }
}

/// One on f16 that keeps subnormals, which small queries and weights need. MI200's flushes them. RDNA's
/// cards have the arithmetic to keep up with their memory without one.
fn instruction(hardware: &Hardware) -> Option<Mma> {
    match hardware.tensor_cores.mma? {
        sync @ Mma::Sync { .. } => Some(sync),
        Mma::SyncFp8 => Some(Mma::Sync { converts: true }),
        Mma::MfmaFnuz | Mma::MfmaFp8 => Some(Mma::MfmaF16),
        Mma::MfmaF16 | Mma::WmmaFp8 | Mma::Halves(..) => None,
    }
}

/// Units and depth.
const SHAPES: [(usize, usize); 3] = [(128, 4), (64, 4), (256, 2)];
pub(super) const USUAL_FILL: usize = 4;
const FILLS: [usize; 3] = [USUAL_FILL, 2, 8];

impl fmt::Display for AttentionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attention(cube_dim={}, depth={}, ", self.cube.units, self.depth)?;
        match self.split_k {
            SplitK::Fill(fill) => write!(f, "fill={fill})"),
            SplitK::Fixed => f.write_str("split_k=fixed)"),
            SplitK::Never => f.write_str("split_k=1)"),
        }
    }
}
