//! A rough model of a plan's time, which ranks plans without timing them.

use super::{GemmPlan, plan::Kernel};
use crate::{Hardware, blocks::BLOCK};

/// In cycles.
pub fn estimate(plan: GemmPlan, hardware: &Hardware, [tokens, outputs, inputs]: [usize; 3]) -> u64 {
    let [tall, wide] = plan.span();
    let tiles = tokens.div_ceil(tall) * outputs.div_ceil(wide);
    let (cubes, rate) = match plan.0 {
        Kernel::Hopper(plan) => (plan.cluster_cubes(), 3500),
        Kernel::Decode(_) => (1, 900),
        Kernel::Tiles(_) => (1, 1000),
        Kernel::Cooperative(_) => (1, 300),
        Kernel::Plain(_) => (1, 40),
    };
    let waves = (tiles * cubes).div_ceil(hardware.processors as usize);
    let block = tall * wide * BLOCK / cubes / rate + (tall + wide) * 2 / cubes;
    (waves * inputs.div_ceil(BLOCK).max(1) * block) as u64
}
