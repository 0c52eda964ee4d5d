//! The plans that a device can run on a shape, in the order of the cost model.

use super::{
    Format, GemmPlan, catalog,
    cost_model::{estimate, is_fallback},
};
use crate::common::{Hardware, Refusal};

const MOST_TIMED: usize = 5;

pub struct Ranking<'a> {
    hardware: &'a Hardware,
    outputs: usize,
    /// Each with its estimated time, fastest first.
    plans: Vec<(u64, GemmPlan)>,
}

impl<'a> Ranking<'a> {
    /// Of the plans for a grouped GEMM, if it `gathers`.
    pub fn new(hardware: &'a Hardware, shape: ([usize; 3], Format), gathers: bool) -> Self {
        let mut plans: Vec<_> = catalog::kernels(hardware, shape.1, gathers)
            .map(GemmPlan)
            .filter(|plan| plan.fits(hardware, shape.1))
            .map(|plan| (estimate(plan, hardware, shape), plan))
            .collect();
        plans.sort_by_key(|&(time, _)| time);
        Self { hardware, outputs: shape.0[1], plans }
    }

    pub fn plans(self) -> Vec<GemmPlan> {
        self.plans.into_iter().map(|(_, plan)| plan).collect()
    }

    /// Those that are worth timing.
    pub fn promising(self) -> Vec<GemmPlan> {
        let (least, guess) = self.plans[0];
        let is_promising = |&(time, plan): &(u64, GemmPlan)| {
            let is_fallback =
                plan.mma().is_some_and(|mma| is_fallback(mma, self.hardware, self.outputs));
            plan == guess || (time <= least * 3 / 2 && !is_fallback)
        };
        self.plans.into_iter().filter(is_promising).take(MOST_TIMED).map(|(_, plan)| plan).collect()
    }

    pub fn best(self, cube_dim: Option<u32>) -> Result<GemmPlan, Refusal> {
        let plans = self.plans();
        let has_units =
            |plan: &GemmPlan| cube_dim.is_none_or(|units| plan.units() == units as usize);
        plans.iter().copied().find(has_units).ok_or_else(|| {
            let mut known: Vec<usize> = plans.into_iter().map(GemmPlan::units).collect();
            known.sort_unstable();
            known.dedup();
            Refusal::UnplannedCubeDim { found: cube_dim.unwrap_or(0), known }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warm_up_times_the_plans_that_were_fastest_on_an_h200() {
        let [hopper, ..] = Hardware::samples();
        for (shape, fastest) in [
            ([1, 7168, 7168], "tile=32x64, cluster=1x1"),
            ([16, 4096, 14_336], "tile=32x32, cluster=1x1"),
            ([16, 14_080, 16_384], "tile=32x112, cluster=1x1"),
            ([16, 16_384, 7168], "tile=32x128, cluster=1x1"),
            ([64, 4096, 14_336], "tile=64x32, cluster=1x1"),
            ([128, 7168, 7168], "tile=128x64, cluster=1x1"),
            ([128, 7168, 16_384], "tile=128x64, cluster=1x1"),
            ([128, 8192, 8192], "tile=128x64, cluster=1x1"),
            ([128, 14_080, 16_384], "tile=128x112, cluster=1x1"),
            ([128, 16_384, 7168], "tile=128x128, cluster=1x1"),
            ([256, 7168, 7168], "tile=128x112, cluster=1x1"),
            ([256, 7168, 16_384], "tile=128x112, cluster=1x1"),
            ([256, 8192, 8192], "tile=128x128, cluster=1x1"),
            ([256, 14_080, 16_384], "tile=128x224, cluster=2x1"),
            ([256, 16_384, 7168], "tile=128x256, cluster=2x1"),
            ([1024, 7168, 7168], "tile=128x224, cluster=2x1"),
            ([4096, 7168, 7168], "tile=128x256, cluster=2x1"),
            ([16_384, 8192, 8192], "tile=192x128, cluster=1x2"),
        ] {
            let timed = Ranking::new(&hopper, (shape, Format::Fp8), false).promising();
            let names = Vec::from_iter(timed.iter().map(GemmPlan::to_string));
            assert!(names.iter().any(|name| name.contains(fastest)), "{shape:?}: {names:?}");
        }
    }
}
