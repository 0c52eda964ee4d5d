//! A rough model of a plan's time, which ranks plans without timing them. Its constants are
//! nanoseconds, fitted to sweeps of every plan on an H200. No AMD card has been measured, so there
//! it only keeps plans in a sensible order until warm-up times them.

use super::{Format, GemmPlan, hopper::Feed, plan::Kernel};
use crate::common::{Hardware, Mma, blocks::BLOCK};

/// Each processor's memory bandwidth, in bytes a nanosecond.
const PROCESSOR_BYTES: usize = 32;
/// For each processor. With these many, Hopper's narrowest tiles keep most of them busy.
const WIDE_OUTPUTS: usize = 24;

/// Whether the device has a faster instruction for a layer with these many `outputs`. Timed alone, `decode` can
/// match `wgmma` on a wide one, but between other kernels its cubes crowd onto some processors.
pub fn is_fallback(mma: Mma, hardware: &Hardware, outputs: usize) -> bool {
    let cores = hardware.tensor_cores;
    (cores.wgmma && outputs >= WIDE_OUTPUTS * hardware.processors as usize)
        || (!matches!(mma, Mma::Halves(..)) && Some(mma) != cores.mma)
}

/// Of a launch that gates and quantises these many 16-bit values, with the time to store them first.
pub fn quantizer_time(hardware: &Hardware, values: usize) -> u64 {
    2500 + 3 * values as u64 / (hardware.processors as usize * PROCESSOR_BYTES) as u64
}

pub fn estimate(
    plan: GemmPlan,
    hardware: &Hardware,
    ([tokens, outputs, inputs], format): ([usize; 3], Format),
) -> u64 {
    let ([tall, wide], span) = (plan.tile(), plan.span());
    let (processors, splits) = (hardware.processors as usize, plan.k_splits() as u64);
    let cluster: usize = plan.cluster().iter().product();
    // The time of the launch; of a tile's block when compute-bound; and of one when latency-bound.
    let (launch, busy, waiting) = match plan.0 {
        Kernel::Hopper(plan) => {
            let fetched = tall / plan.cluster[1] + wide / plan.cluster[0];
            let busy = match plan.feed {
                Feed::Blocks if plan.is_transposed() => 70 + wide,
                // A lone warpgroup cannot scale products while it multiplies.
                Feed::Blocks if plan.groups() == 1 => (80 + wide * 3 / 2).max(wide * 5 / 2),
                Feed::Blocks => 55 + (tall + wide) * 2 / 5 + tall * wide / 62,
                Feed::Chunks if plan.is_transposed() => 70 + wide * 6 / 5,
                Feed::Chunks => (90 + wide * 6 / 5).max(tall * wide / 40),
                // A box that overhangs the tokens is slow to fill.
                Feed::Boxes => tall * wide / 71 + fetched / 2 + if tokens < tall { 100 } else { 0 },
            };
            // A cube with half the inputs has one tile, and so pays for each.
            let tiles = if plan.splits {
                3000 * (tokens * outputs / (tall * wide * processors / 2)).max(1)
            } else {
                0
            };
            (2900 + 1500 * cluster + tiles, busy, 0)
        }
        Kernel::Decode(plan) => (2500, (35 + 36 * plan.groups) * format.size(), 750 / plan.planes),
        Kernel::Tiles(_) => (2500, 90 + tall * wide / 10, (18 * tall).max(1250)),
        Kernel::Cooperative(_) => (2500, 100 + tall * wide / 3, 2900),
        Kernel::Plain(plan) => (2500, wide * (50 + 13 * tall) / 10, 1600 * tall / plan.k_splits),
    };
    let is_fallback = plan.mma().is_some_and(|mma| is_fallback(mma, hardware, outputs));
    let (launch, busy) = if is_fallback { (launch + 2000, busy * 2) } else { (launch, busy) };

    let cubes = tokens.div_ceil(span[0]) as u64 * (outputs.div_ceil(span[1]) * cluster) as u64;
    let blocks = (inputs * format.size()).div_ceil(BLOCK).max(1) as u64;
    let bounds = [
        (cubes * splits).div_ceil(processors as u64) * blocks.div_ceil(splits) * busy as u64,
        blocks * waiting as u64,
        blocks * (outputs * BLOCK / (processors * PROCESSOR_BYTES)) as u64,
    ];
    // They overlap, though not perfectly.
    let longest = bounds.into_iter().max().unwrap_or(0);
    launch as u64 + longest + (bounds.iter().sum::<u64>() - longest) * 3 / 10
}
