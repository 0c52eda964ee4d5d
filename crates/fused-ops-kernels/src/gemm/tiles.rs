//! The GEMM for many tokens on the m16n8k16 instruction. Each plane has a slab of its own. All share
//! the tile's tokens, which are widened once, half a block ahead, into shared memory.

use super::{epilogue::*, operand::*, slab::*, tiling::*, widen::Pairs};
use crate::{blocks::SLAB, parts::grid::grid_row};
use cubecl::prelude::*;

/// Shared memory holds two steps in a vector.
const VECTORS: usize = STEPS / 2;
/// The groups whose instructions are interleaved.
const BATCH: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiles {
    /// Whole batches of groups.
    pub tokens: usize,
    pub planes: usize,
    /// Widens with the device's own conversion.
    pub converts: bool,
}

impl Tiles {
    pub fn shared_bytes(self) -> usize {
        2 * LANES * (self.groups() * VECTORS * 16 + self.planes * self.twos() * 8)
    }

    fn groups(self) -> usize {
        self.tokens / GROUP
    }

    /// The most groups that a plane stages.
    fn turns(self) -> usize {
        self.groups().div_ceil(self.planes)
    }

    /// The twos of tokens whose factors a lane stages.
    fn twos(self) -> usize {
        self.tokens.div_ceil(2 * LANES)
    }
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn tiles_gemm<O: Float>(
    activations: &Operand,
    weights: &Operand,
    epilogue: &mut Epilogue<O>,
    tiling: &Tiling,
    #[comptime] plan: Tiles,
    #[define(O)] _dtype: ElemType,
) {
    let (groups, corner) = (comptime![plan.groups()], tiling.corner(grid_row()));
    let (plane, converts) = (UNIT_POS as usize / LANES, comptime![plan.converts]);
    let (token, stride) = (corner.token + plane * GROUP, comptime![plan.planes * GROUP]);
    let output = corner.output + plane * SLAB;
    let own = Corner { token: corner.token + UNIT_POS as usize % LANES * 2, output };
    let mut slab_codes = Codes::new(QUAD);
    let mut token_codes = Codes::new(comptime![plan.turns()]);
    let mut scales = Scales::new(comptime![plan.twos()]);
    token_codes.load_groups(activations, 0, token, stride);
    slab_codes.load_slab(weights, 0, output);
    scales.load(activations, weights, 0, own, comptime![2 * LANES]);

    let mut stage = Stage::new(plan);
    let mut sums = Sums::zeros(groups);
    for half in 0..2 * tiling.blocks {
        let side = half % 2;
        stage.write_tokens(side, &token_codes.widened(converts));
        stage.write_factors(side, &scales.factors(converts));
        let slab = slab_codes.widened(converts);
        // The branch also keeps the assembler from putting these loads off.
        if half + 1 < 2 * tiling.blocks {
            token_codes.load_groups(activations, half + 1, token, stride);
            slab_codes.load_slab(weights, half + 1, output);
            if side == 1 {
                scales.load(activations, weights, half / 2 + 1, own, comptime![2 * LANES]);
            }
        }
        // One barrier is enough, since a half is staged beside the last, not over it.
        sync_cube();
        #[unroll]
        for batch in 0..comptime![groups / BATCH] {
            let first = comptime![batch * BATCH];
            sums.add(&slab, &stage.tokens(side, first), &stage.factors(side, first), first, BATCH);
        }
    }

    let bias = epilogue.bias(output + lane_output());
    #[unroll]
    for index in 0..comptime![2 * groups] {
        let token = corner.token + lane_token(index);
        epilogue.store(token, output + lane_output(), sums.quads[index], bias);
    }
}

/// Two halves of a block of the tile's tokens, side by side.
#[derive(CubeType)]
struct Stage {
    /// `[side, group, vector, lane]`.
    values: Shared<[Chunk]>,
    /// `[side, plane, two]`. A plane multiplies the scales once, rather than once in every lane.
    factors: Shared<[Two]>,
    #[cube(comptime)]
    plan: Tiles,
}

#[cube]
impl Stage {
    fn new(#[comptime] plan: Tiles) -> Stage {
        Stage {
            values: Shared::new_slice(comptime![2 * plan.groups() * VECTORS * LANES]),
            factors: Shared::new_slice(comptime![2 * plan.planes * plan.twos() * LANES]),
            plan,
        }
    }

    /// Writes the plane's groups.
    fn write_tokens(&mut self, side: usize, tokens: &Array<Pairs>) {
        let plan = comptime![self.plan];
        #[unroll]
        for turn in 0..comptime![plan.turns()] {
            let group = UNIT_POS as usize / LANES + turn * comptime![plan.planes];
            let is_whole = comptime![(turn + 1) * plan.planes <= plan.groups()];
            if is_whole.runtime() || group < comptime![plan.groups()] {
                let start = self.lane_values(side, group);
                #[unroll]
                for vector in 0..VECTORS {
                    let mut words = Chunk::empty();
                    #[unroll]
                    for word in 0..4usize {
                        let step = tokens[turn * STEPS + vector * 2 + word / 2];
                        words.insert(word, step.extract(word % 2));
                    }
                    self.values[start + vector * LANES] = words;
                }
            }
        }
    }

    fn write_factors(&mut self, side: usize, factors: &Array<Two>) {
        let start = self.plane_factors(side) + UNIT_POS as usize % LANES;
        #[unroll]
        for two in 0..comptime![self.plan.twos()] {
            self.factors[start + two * LANES] = factors[two];
        }
    }

    /// A batch of groups, from the group `first`.
    fn tokens(&self, side: usize, #[comptime] first: usize) -> Array<Pairs> {
        let mut steps = Array::<Pairs>::new(BATCH * STEPS);
        let start = self.lane_values(side, 0);
        #[unroll]
        for vector in 0..BATCH * VECTORS {
            let words = self.values[start + (first * VECTORS + vector) * LANES];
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

    /// Those of the lane's tokens in that batch.
    fn factors(&self, side: usize, #[comptime] first: usize) -> Array<Two> {
        let mut factors = Array::<Two>::new(BATCH);
        let start = self.plane_factors(side) + lane_token(0) / 2;
        #[unroll]
        for group in 0..BATCH {
            factors[group] = self.factors[start + (first + group) * (GROUP / 2)];
        }
        factors
    }

    fn lane_values(&self, side: usize, group: usize) -> usize {
        (side * comptime![self.plan.groups()] + group) * VECTORS * LANES + UNIT_POS as usize % LANES
    }

    fn plane_factors(&self, side: usize) -> usize {
        let plane = side * comptime![self.plan.planes] + UNIT_POS as usize / LANES;
        plane * comptime![self.plan.twos() * LANES]
    }
}
