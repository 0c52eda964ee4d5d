//! The GEMM for many tokens, on any [`Mma`]. Each plane has 32 outputs of its own. All share the tile's
//! tokens, which are made into fragments once, a slice ahead, in shared memory.

use super::{epilogue::*, operand::*, plane_tile::*, tile::Tile, tiling::*};
use crate::common::{
    blocks::SCALE_ROWS,
    dependent_launch::await_earlier_kernels,
    grid::grid_row,
    mma::{Family, Fragment, Mma},
};
use cubecl::prelude::*;

/// Shared memory holds two steps in a vector.
const VECTORS: usize = STEPS / 2;
/// A lane's vectors of products, among the instructions that are interleaved.
const BATCH_VECTORS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiles {
    /// Whole batches.
    pub groups: usize,
    pub planes: usize,
    pub mma: Mma,
}

impl Tiles {
    /// With more, registers spill. RDNA 4's 16-bit fragments are twice the size of the others.
    pub fn most_groups(mma: Mma, has_large_accumulators: bool) -> usize {
        match mma {
            Mma::Halves(Family::Wmma, _) => 4,
            Mma::Halves(..) => 8,
            _ if has_large_accumulators => 16,
            _ => 8,
        }
    }

    pub fn shared_bytes(self) -> usize {
        let scales = self.mma.lane_rows() * size_of::<f32>();
        2 * self.groups * self.mma.lanes() * (VECTORS * 16 + scales)
    }

    /// The groups whose instructions are interleaved.
    fn batch(self) -> usize {
        BATCH_VECTORS / group_vectors(self.mma)
    }

    /// The most groups that a plane stages.
    fn groups_per_plane(self) -> usize {
        self.groups.div_ceil(self.planes)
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
    await_earlier_kernels();
    let (mma, groups) = (comptime![plan.mma], comptime![plan.groups]);
    let (slices, batch) = (comptime![slices(mma)], comptime![plan.batch()]);
    let size!(C) = comptime![mma.lane_rows()];
    let (origin, plane) = (tiling.origin(grid_row()), UNIT_POS as usize / comptime![mma.lanes()]);
    let tile = Tile::open(tiling, origin);
    let token = origin.token + plane * comptime![mma.columns()];
    let stride = comptime![plan.planes * mma.columns()];
    let output = origin.output + plane * SCALE_ROWS;
    let mut weight_codes = Codes::<f32>::new(comptime![weight_rows(mma)], mma);
    let mut token_codes = Codes::<Vector<f32, C>>::new(comptime![plan.groups_per_plane()], mma);
    load_groups::<C>(&mut token_codes, activations, &tile, 0, token, stride);
    load_weights(&mut weight_codes, weights, &tile, 0, output);

    let mut stage = Stage::<C>::new(plan);
    let mut sums = Sums::zeros(&tile, groups, mma);
    for slice in 0..slices * tiling.blocks {
        let first = slice % 2 * groups;
        stage.write(first, &token_codes.fragments());
        let weight_tile = weight_codes.fragments();
        // The branch also stops the assembler from delaying these loads.
        if slice + 1 < slices * tiling.blocks {
            load_groups::<C>(&mut token_codes, activations, &tile, slice + 1, token, stride);
            load_weights(&mut weight_codes, weights, &tile, slice + 1, output);
        }
        // One barrier is enough, since the stage is double-buffered.
        sync_cube();
        #[unroll]
        for index in 0..comptime![groups / batch] {
            let group = comptime![index * batch];
            sums.add::<C>(&weight_tile, &stage.read(first + group), group, batch);
        }
    }

    let (vectors, mut biases) = (comptime![group_vectors(mma)], Sequence::<Float4>::new());
    let lane_outputs = comptime![vectors / mma.lane_rows()];
    #[unroll]
    for index in 0..lane_outputs {
        biases.push(epilogue.bias(output + lane_output(index, mma)));
    }
    #[unroll]
    for index in 0..comptime![groups * vectors] {
        let token = tile.output_row(origin.token + lane_token(index, mma));
        let bias = *biases.index(comptime![index % lane_outputs]);
        epilogue.store(token, output + lane_output(index, mma), sums.vectors[index] + bias);
    }
}

/// A double buffer of the tile's tokens, a slice in each half, laid out by lane.
#[derive(CubeType)]
struct Stage<C: Size> {
    /// `[group, vector, lane]`.
    values: Shared<[Chunk]>,
    /// `[group, lane]`.
    scales: Shared<[Vector<f32, C>]>,
    #[cube(comptime)]
    plan: Tiles,
}

#[cube]
impl<C: Size> Stage<C> {
    fn new(#[comptime] plan: Tiles) -> Stage<C> {
        let entries = comptime![2 * plan.groups * plan.mma.lanes()];
        Stage::<C> {
            values: Shared::new_slice(comptime![entries * VECTORS]),
            scales: Shared::new_slice(entries),
            plan,
        }
    }

    /// Writes the plane's groups, counted from the group `first`.
    fn write(&mut self, first: usize, tokens: &Fragments<Vector<f32, C>>) {
        let (plan, lanes) = (comptime![self.plan], comptime![self.plan.mma.lanes()]);
        let lane = UNIT_POS as usize % lanes;
        #[unroll]
        for own_group in 0..comptime![plan.groups_per_plane()] {
            let group = UNIT_POS as usize / lanes + own_group * comptime![plan.planes];
            let is_whole = comptime![(own_group + 1) * plan.planes <= plan.groups];
            if is_whole.runtime() || group < comptime![plan.groups] {
                #[unroll]
                for vector in 0..VECTORS {
                    let mut words = Chunk::empty();
                    #[unroll]
                    for word in 0..4usize {
                        let step = tokens.steps[own_group * STEPS + vector * 2 + word / 2];
                        words.insert(word, step.extract(word % 2));
                    }
                    self.values[((first + group) * VECTORS + vector) * lanes + lane] = words;
                }
                self.scales[(first + group) * lanes + lane] = tokens.scales[own_group];
            }
        }
    }

    /// A batch of groups, from the group `first`.
    fn read(&self, first: usize) -> Fragments<Vector<f32, C>> {
        let (batch, lanes) = (comptime![self.plan.batch()], comptime![self.plan.mma.lanes()]);
        let mut steps = Array::<Fragment>::new(comptime![batch * STEPS]);
        let mut scales = Array::<Vector<f32, C>>::new(batch);
        let lane = UNIT_POS as usize % lanes;
        #[unroll]
        for vector in 0..comptime![batch * VECTORS] {
            let words = self.values[first * VECTORS * lanes + lane + vector * lanes];
            #[unroll]
            for step in 0..2usize {
                let mut fragment = Fragment::empty();
                fragment.insert(0usize, words.extract(step * 2));
                fragment.insert(1usize, words.extract(step * 2 + 1));
                steps[vector * 2 + step] = fragment;
            }
        }
        #[unroll]
        for group in 0..batch {
            scales[group] = self.scales[first * lanes + lane + group * lanes];
        }
        Fragments::<Vector<f32, C>>::new(steps, scales)
    }
}
