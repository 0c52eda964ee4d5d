//! Which tiles a cube takes, and which part of each it fetches for its cluster.

use super::shape::Hopper;
use crate::gemm::tiling::*;
use cubecl::prelude::*;

/// The cube's coordinates in its cluster, along the tokens and along the outputs.
#[cube]
fn cluster_coord(#[comptime] plan: Hopper) -> (usize, usize) {
    let rank = CUBE_POS_X as usize % comptime![plan.cluster_cubes()];
    (rank % comptime![plan.cluster[0]], rank / comptime![plan.cluster[0]])
}

/// Which half of the inputs the cube has, if they are split.
#[cube]
pub fn split_rank(#[comptime] plan: Hopper) -> usize {
    CUBE_POS_X as usize % comptime![1 + usize::from(plan.splits)]
}

/// The first of the cluster's tiles.
#[cube]
pub fn first_tile(#[comptime] plan: Hopper) -> usize {
    CUBE_POS_X as usize / comptime![plan.launched_cubes()]
}

/// From one of the cluster's tiles to its next.
#[cube]
pub fn tile_step(#[comptime] plan: Hopper) -> usize {
    CUBE_COUNT_X as usize / comptime![plan.launched_cubes()]
}

/// The cube's own part of its cluster's tile. It may lie wholly past the edge.
#[cube]
pub fn own_origin(tiling: &Tiling, tile: usize, #[comptime] plan: Hopper) -> Origin {
    let origin = tiling.origin(tile);
    let (down, across) = cluster_coord(plan);
    Origin {
        token: origin.token + down * comptime![plan.tokens],
        output: origin.output + across * comptime![plan.outputs],
    }
}

/// Of all `tokens`, those in the tile.
#[cube]
pub fn held_tokens(tokens: usize, origin: Origin, #[comptime] plan: Hopper) -> usize {
    min(tokens - min(origin.token, tokens), comptime![plan.tokens].runtime())
}

/// The rows of an operand's tile that this cube fetches. It multicasts them to each cube that has the
/// same tile. The weights' may take two copies.
#[derive(CubeType)]
pub struct Share {
    pub skipped: usize,
    pub rows: usize,
    /// A mask of the cluster's cubes.
    pub cubes: u32,
}

#[cube]
impl Share {
    pub fn of(is_weights: bool, #[comptime] plan: Hopper) -> Share {
        let (tall, wide) = (comptime![plan.cluster[0]], comptime![plan.cluster[1]]);
        let (down, across) = cluster_coord(plan);
        let rows =
            select(is_weights, comptime![plan.outputs / tall], comptime![plan.tokens / wide]);
        let same_outputs = comptime![(1u32 << tall) - 1].runtime() << (across * tall) as u32;
        let same_tokens = comptime![(0..wide).map(|cube| 1u32 << (cube * tall)).sum::<u32>()]
            .runtime()
            << down as u32;
        Share {
            skipped: select(is_weights, down, across) * rows,
            rows,
            cubes: select(is_weights, same_outputs, same_tokens),
        }
    }
}
