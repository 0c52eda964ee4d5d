//! The GEMM for many tokens on the m16n8k16 instruction. Each plane has a slab of its own. All share
//! the tile's tokens, which are widened once, a block ahead, into shared memory.

use super::{epilogue::*, operand::*, slab::*, tiling::*, widen::Pairs};
use crate::{blocks::SLAB, parts::grid::grid_row};
use cubecl::prelude::*;

/// Shared memory holds two steps in a vector.
const VECTORS: usize = STEPS / 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiles {
    pub tokens: usize,
    pub planes: usize,
    /// Widens with the device's own conversion.
    pub converts: bool,
}

impl Tiles {
    pub fn shared_bytes(self) -> usize {
        2 * self.groups() * LANES * (VECTORS * 16 + 8)
    }

    fn groups(self) -> usize {
        self.tokens / GROUP
    }

    /// The most groups that a plane stages.
    fn turns(self) -> usize {
        self.groups().div_ceil(self.planes)
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
pub fn tiles_gemm<O: Float>(
    activations: &Operand,
    weights: &Operand,
    epilogue: &mut Epilogue<O>,
    tiling: &Tiling,
    #[comptime] plan: Tiles,
    #[define(O)] _dtype: ElemType,
) {
    let (groups, corner) = (comptime![plan.groups()], tiling.corner(grid_row()));
    let output = corner.output + UNIT_POS as usize / LANES * SLAB;
    let mut stage = Stage::new(plan);
    let mut slab_codes = SlabCodes::new();
    stage.load(activations, 0, corner.token);
    slab_codes.load(weights, 0, output);

    let mut sums = Sums::zeros(groups);
    for block in 0..tiling.blocks {
        let first = block % 2 * groups;
        stage.publish(first);
        let slab = slab_codes.widened(comptime![plan.converts]);
        let next = min(block + 1, tiling.blocks - 1);
        stage.load(activations, next, corner.token);
        slab_codes.load(weights, next, output);
        // One barrier is enough, since a block is staged beside the last, not over it.
        sync_cube();
        #[unroll]
        for group in 0..groups {
            sums.add(group, &slab, &stage.steps(first + group), stage.scales(first + group));
        }
    }

    let bias = epilogue.bias(output + lane_output());
    #[unroll]
    for index in 0..comptime![2 * groups] {
        let token = corner.token + index / 2 * GROUP + lane_token() + index % 2;
        epilogue.store(token, output + lane_output(), sums.quads[index], bias);
    }
}

/// Two blocks of the tile's tokens, each lane's values in a place of its own.
#[derive(CubeType)]
struct Stage {
    codes: GroupCodes,
    /// `[group, vector, lane]`.
    values: Shared<[Chunk]>,
    /// `[group, lane]`.
    scales: Shared<[TokenScales]>,
    #[cube(comptime)]
    plan: Tiles,
}

#[cube]
impl Stage {
    fn new(#[comptime] plan: Tiles) -> Stage {
        Stage {
            codes: GroupCodes::new(comptime![plan.turns()]),
            values: Shared::new_slice(comptime![2 * plan.groups() * VECTORS * LANES]),
            scales: Shared::new_slice(comptime![2 * plan.groups() * LANES]),
            plan,
        }
    }

    fn load(&mut self, activations: &Operand, block: usize, token: usize) {
        let plan = comptime![self.plan];
        #[unroll]
        for turn in 0..comptime![plan.turns()] {
            let group = UNIT_POS as usize / LANES + turn * comptime![plan.planes];
            self.codes.load(turn, activations, block, token + group * GROUP);
        }
    }

    /// Writes what was loaded, from the group `first` on.
    fn publish(&mut self, first: usize) {
        let (plan, lane) = (comptime![self.plan], UNIT_POS as usize % LANES);
        #[unroll]
        for turn in 0..comptime![plan.turns()] {
            let group = UNIT_POS as usize / LANES + turn * comptime![plan.planes];
            if group < comptime![plan.groups()] {
                let steps = self.codes.widened(turn, comptime![plan.converts]);
                #[unroll]
                for vector in 0..VECTORS {
                    let mut words = Chunk::empty();
                    #[unroll]
                    for word in 0..4usize {
                        words.insert(word, steps[vector * 2 + word / 2].extract(word % 2));
                    }
                    self.values[((first + group) * VECTORS + vector) * LANES + lane] = words;
                }
                self.scales[(first + group) * LANES + lane] = self.codes.scales(turn);
            }
        }
    }

    fn steps(&self, group: usize) -> Array<Pairs> {
        let mut steps = Array::<Pairs>::new(STEPS);
        #[unroll]
        for vector in 0..VECTORS {
            let words = self.values[(group * VECTORS + vector) * LANES + UNIT_POS as usize % LANES];
            #[unroll]
            for step in 0..2usize {
                let mut pairs = Pairs::empty();
                pairs.insert(0usize, words.extract(step * 2));
                pairs.insert(1usize, words.extract(step * 2 + 1));
                steps[vector * 2 + step] = pairs;
            }
        }
        steps
    }

    fn scales(&self, group: usize) -> TokenScales {
        self.scales[group * LANES + UNIT_POS as usize % LANES]
    }
}
