use super::{
    Format, catalog,
    cooperative::{Cooperative, SIDE},
    cost_model::{estimate, quantizer_time},
    decode::Decode,
    epilogue::VECTOR_SIZE,
    hopper::{Feed, Hopper},
    plain::Plain,
    ranking::Ranking,
    tiles::Tiles,
};
use crate::common::{
    Half, Hardware, KernelPlan, Mma, Refusal, TensorCores,
    blocks::{BLOCK, SCALE_ROWS},
};
use std::fmt;

/// The most tokens, and the most outputs.
pub const MAX_ROWS: usize = 1 << 24;
/// Keeps a unit's loop within lavapipe's cap on iterations.
pub const MAX_INPUTS: usize = 1 << 20;

/// How a GEMM is laid over the device. Any plan that a device can run on a [`Format`] serves
/// any shape.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GemmPlan(pub(super) Kernel);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kernel {
    Hopper(Hopper),
    Decode(Decode),
    Tiles(Tiles),
    Cooperative(Cooperative),
    Plain(Plain),
}

impl KernelPlan for GemmPlan {
    /// Tokens, outputs and inputs, and what the operands hold.
    type Shape = ([usize; 3], Format);

    fn kernel_version(hardware: &Hardware) -> u32 {
        let TensorCores { fp8, mma, wgmma, .. } = hardware.tensor_cores;
        1 + u32::from(fp8 || mma.is_some_and(|mma| !mma.is_nvidia())) + u32::from(wgmma)
    }

    fn legal(hardware: &Hardware, shape: Self::Shape) -> Vec<Self> {
        Ranking::new(hardware, shape, false).plans()
    }

    fn promising(hardware: &Hardware, shape: Self::Shape, _: &[Self]) -> Vec<Self> {
        Ranking::new(hardware, shape, false).promising()
    }

    fn best(
        hardware: &Hardware,
        shape: Self::Shape,
        cube_dim: Option<u32>,
    ) -> Result<Self, Refusal> {
        Ranking::new(hardware, shape, false).best(cube_dim)
    }

    fn validated(self, hardware: &Hardware, shape: Self::Shape) -> Result<Self, Refusal> {
        if self.fits(hardware, shape.1) {
            Ok(self)
        } else {
            Err(Refusal::ForeignPlan(self.to_string()))
        }
    }
}

impl GemmPlan {
    /// Whether it can quantise a gate's `outputs`, which takes tiles of one whole block of them.
    pub fn quantizes(self, outputs: usize) -> bool {
        outputs.is_multiple_of(BLOCK)
            && matches!(self.0, Kernel::Hopper(own) if own.feed == Feed::Blocks && own.outputs == 2 * BLOCK)
    }

    /// A plan that [`quantizes`](Self::quantizes) a dense GEMM of `shape` and has this one's sums, if that should be
    /// faster than this one and a quantiser.
    pub fn quantizing(self, hardware: &Hardware, shape: [usize; 3]) -> Option<Self> {
        let Kernel::Hopper(own) = self.0 else { return None };
        let (tokens, cluster) = if own.tokens <= 64 { (own.tokens, [1, 1]) } else { (128, [2, 1]) };
        let wide = Hopper { tokens, outputs: 2 * BLOCK, cluster, ..own };
        if own.is_transposed() && own.groups() != wide.groups() {
            return None;
        }
        let wide = Self(Kernel::Hopper(wide));
        let time = |plan: Self| estimate(plan, hardware, (shape, Format::Fp8));
        let is_faster = time(wide) <= time(self) + quantizer_time(hardware, shape[0] * shape[1]);
        (shape[1].is_multiple_of(2) && wide.quantizes(shape[1] / 2) && is_faster).then_some(wide)
    }

    /// As a launch on so many `tokens` runs it.
    pub(super) fn shortened(self, tokens: usize) -> Self {
        let Kernel::Hopper(own) = self.0 else { return self };
        Self(Kernel::Hopper(own.shortened(tokens)))
    }

    /// The cubes of a cluster, along the tokens and along the outputs.
    pub(super) fn cluster(self) -> [usize; 2] {
        if let Kernel::Hopper(plan) = self.0 { plan.cluster } else { [1, 1] }
    }

    /// The cubes that share the inputs of a tile.
    pub(super) fn k_splits(self) -> usize {
        if matches!(self.0, Kernel::Hopper(plan) if plan.splits) { 2 } else { 1 }
    }

    /// The [`tile`](Self::tile) of a whole cluster.
    pub(super) fn span(self) -> [usize; 2] {
        [0, 1].map(|axis| self.tile()[axis] * self.cluster()[axis])
    }

    /// The tokens and the outputs that a cube makes at a time.
    pub(super) fn tile(self) -> [usize; 2] {
        match self.0 {
            Kernel::Hopper(plan) => [plan.tokens, plan.outputs],
            Kernel::Decode(plan) => [plan.groups * plan.mma.columns(), SCALE_ROWS],
            Kernel::Tiles(plan) => [plan.groups * plan.mma.columns(), plan.planes * SCALE_ROWS],
            Kernel::Cooperative(plan) => [plan.tokens, plan.planes * SIDE],
            Kernel::Plain(plan) => [plan.tokens, plan.vectors * VECTOR_SIZE],
        }
    }

    pub(super) fn mma(self) -> Option<Mma> {
        match self.0 {
            Kernel::Decode(Decode { mma, .. }) | Kernel::Tiles(Tiles { mma, .. }) => Some(mma),
            _ => None,
        }
    }

    pub(super) fn units(self) -> usize {
        match self.0 {
            Kernel::Hopper(plan) => plan.units(),
            Kernel::Decode(Decode { planes, mma, .. })
            | Kernel::Tiles(Tiles { planes, mma, .. }) => planes * mma.lanes(),
            Kernel::Cooperative(plan) => plan.planes * plan.lanes,
            Kernel::Plain(plan) => plan.vectors * plan.k_splits,
        }
    }

    pub(super) fn fits(self, hardware: &Hardware, format: Format) -> bool {
        let tensor_cores = hardware.tensor_cores;
        let has = |mma: Mma| catalog::instructions(hardware, format).contains(&mma);
        self.units() <= hardware.max_units as usize
            && match self.0 {
                Kernel::Hopper(plan) => match (plan.feed, format) {
                    (Feed::Blocks, Format::Fp8) | (Feed::Chunks, Format::Halves(_)) => {
                        tensor_cores.wgmma
                    }
                    (Feed::Boxes, Format::Halves(_)) => tensor_cores.tensor_maps,
                    _ => false,
                },
                Kernel::Decode(plan) => has(plan.mma),
                Kernel::Tiles(plan) => {
                    has(plan.mma)
                        && plan.groups
                            <= Tiles::most_groups(plan.mma, tensor_cores.large_accumulators)
                        && plan.shared_bytes() <= hardware.shared_bytes
                }
                Kernel::Cooperative(plan) => {
                    let has_wmma = match format {
                        Format::Fp8 => tensor_cores.wmma,
                        Format::Halves(Half::F16) => {
                            tensor_cores.wmma && !tensor_cores.flushes_f16()
                        }
                        Format::Halves(Half::Bf16) => tensor_cores.wmma_bf16,
                        Format::Singles => false,
                    };
                    has_wmma
                        && plan.lanes == hardware.lanes as usize
                        && plan.shared_bytes() <= hardware.shared_bytes
                }
                Kernel::Plain(_) => true,
            }
    }
}

impl fmt::Display for GemmPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([tokens, outputs], units) = (self.tile(), self.units());
        let (name, detail) = match self.0 {
            Kernel::Hopper(Hopper { cluster: [down, across], feed, staged, splits, .. }) => {
                let feed = if feed == Feed::Boxes { ", tensor_maps" } else { "" };
                let split = if splits { ", split_k=2" } else { "" };
                let staged = if staged > 0 { format!(", staged={staged}") } else { String::new() };
                ("hopper", format!(", cluster={down}x{across}{feed}{staged}{split}"))
            }
            Kernel::Decode(plan) => ("decode", instruction(plan.mma)),
            Kernel::Tiles(plan) => ("tiles", instruction(plan.mma)),
            Kernel::Cooperative(_) => ("cooperative", String::new()),
            Kernel::Plain(_) => ("plain", String::new()),
        };
        write!(f, "{name}(cube_dim={units}, tile={tokens}x{outputs}{detail})")
    }
}

fn instruction(mma: Mma) -> String {
    let setting = match mma {
        Mma::Sync { converts: true } => "widen=convert",
        Mma::Sync { converts: false } => "widen=shift",
        Mma::SyncFp8 => "mma=fp8",
        Mma::MfmaF16 => "mfma=f16",
        Mma::MfmaFnuz => "mfma=fnuz",
        Mma::MfmaFp8 => "mfma=fp8",
        Mma::WmmaFp8 => "wmma=fp8",
        Mma::Halves(_, half) => half.name(),
    };
    format!(", {setting}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_device_has_plans_and_each_has_a_name_of_its_own() {
        let formats = [Format::Fp8, Format::Halves(Half::Bf16), Format::Singles];
        for (hardware, format) in Hardware::samples()
            .into_iter()
            .flat_map(|hardware| formats.map(|format| (hardware, format)))
        {
            let plans = GemmPlan::legal(&hardware, ([5, 130, 256], format));
            assert_eq!(GemmPlan::best(&hardware, ([5, 130, 256], format), None), Ok(plans[0]));
            let names: std::collections::BTreeSet<_> =
                plans.iter().map(|p| p.to_string()).collect();
            assert_eq!(names.len(), plans.len());
        }
    }

    #[test]
    fn a_step_gates_and_quantizes_in_one_launch_with_the_same_sums() {
        let [hopper, ..] = Hardware::samples();
        for tokens in [1, 16, 64, 4096] {
            let shape = [tokens, 28_672, 4096];
            let plans = GemmPlan::legal(&hopper, (shape, Format::Fp8));
            assert!(plans[0].quantizing(&hopper, shape).is_some(), "{tokens}: {}", plans[0]);
            // Those who take turns each have a partial sum.
            let parts = |plan: GemmPlan| match plan.0 {
                Kernel::Hopper(own) if own.is_transposed() => own.groups(),
                _ => 1,
            };
            for plan in plans {
                let wide = plan.quantizing(&hopper, shape);
                assert!(wide.is_none_or(|wide| parts(wide) == parts(plan)), "{plan}");
            }
        }
    }

    #[test]
    fn the_largest_tile_needs_large_accumulators() {
        let [mut nvidia, ..] = Hardware::samples();
        for large_accumulators in [true, false] {
            nvidia.tensor_cores.large_accumulators = large_accumulators;
            let plans = GemmPlan::legal(&nvidia, ([4096; 3], Format::Fp8));
            let is_largest =
                |plan: &GemmPlan| matches!(plan.0, Kernel::Tiles(tiles) if tiles.groups == 16);
            assert_eq!(plans.iter().any(is_largest), large_accumulators);
        }
    }

    #[test]
    fn every_shape_is_guessed_onto_the_fastest_instruction() {
        let [_, mut amd, ..] = Hardware::samples();
        for mma in [Mma::SyncFp8, Mma::MfmaF16, Mma::MfmaFnuz, Mma::MfmaFp8, Mma::WmmaFp8] {
            (amd.tensor_cores.mma, amd.lanes) = (Some(mma), mma.lanes() as u32);
            for tokens in [1, 16, 64, 512, 8192] {
                for [outputs, inputs] in [[1536, 7168], [4096, 4096], [28_672, 4096]] {
                    let plan = GemmPlan::best(&amd, ([tokens, outputs, inputs], Format::Fp8), None)
                        .unwrap();
                    assert_eq!(plan.mma(), Some(mma), "{tokens}x{outputs}x{inputs}: {plan}");
                }
            }
        }
    }

    #[test]
    fn what_cannot_run_is_refused() {
        let [nvidia, amd, ..] = Hardware::samples();
        let hopper = GemmPlan::best(&nvidia, ([4096; 3], Format::Fp8), None).unwrap();
        assert!(matches!(hopper.0, Kernel::Hopper(_)));
        assert!(matches!(
            hopper.validated(&amd, ([4096; 3], Format::Fp8)),
            Err(Refusal::ForeignPlan(_))
        ));
        let odd = GemmPlan::best(&amd, ([1, 1, 1], Format::Fp8), Some(35));
        assert!(matches!(odd, Err(Refusal::UnplannedCubeDim { found: 35, .. })));
    }
}
