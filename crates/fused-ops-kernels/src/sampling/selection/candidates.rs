//! A few candidate tokens in shared memory, sorted by counting those that rank above each (rank
//! sort).

use super::{rank::rank_key, tally::*};
use crate::common::{CubeShape, reduce::group_total};
use cubecl::prelude::*;

/// Sorting costs the square of this. It is the same in every plan, as it picks a row's path.
pub const CAPACITY: u32 = 256;
/// The lanes that share the counting for one token.
const LANES_PER_TOKEN: u32 = 4;

/// The token at which a goal was met.
#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Found {
    pub rank: u64,
    /// The mass ranked before the token, and that mass with its own.
    pub before: u64,
    pub through: u64,
}

#[derive(CubeType)]
pub struct Candidates {
    count: Shared<[Atomic<u32>]>,
    ranks: Shared<[u64]>,
    masses: Shared<[u64]>,
    /// Best first, after `sort`.
    sorted_ranks: Shared<[u64]>,
    running_masses: Shared<[u64]>,
}

#[cube]
impl Candidates {
    pub fn new() -> Candidates {
        Candidates {
            count: Shared::<[Atomic<u32>]>::new_slice(1usize),
            ranks: Shared::new_slice(CAPACITY as usize),
            masses: Shared::new_slice(CAPACITY as usize),
            sorted_ranks: Shared::new_slice(CAPACITY as usize),
            running_masses: Shared::new_slice(CAPACITY as usize),
        }
    }

    /// A barrier must follow, before the first push.
    pub fn clear(&mut self) {
        if UNIT_POS == 0 {
            self.count[0].store(0);
        }
    }

    pub fn push(&mut self, rank: u64) {
        let position = self.count[0].fetch_add(1);
        if position < CAPACITY {
            self.ranks[position as usize] = rank;
        }
    }

    /// How many were pushed. The list is whole only if this is within [`CAPACITY`].
    pub fn count(&self) -> u32 {
        self.count[0].load()
    }

    /// The entry at `position`, in no particular order.
    pub fn unsorted_at(&self, position: u32) -> u64 {
        self.ranks[position as usize]
    }

    /// Sorts a whole list of `len`. The whole cube must call.
    pub fn sort(&mut self, len: u32, scale: Scale, #[comptime] cube: CubeShape) {
        for own in range_stepped(UNIT_POS, len, CUBE_DIM) {
            self.masses[own as usize] = scale.mass(rank_key(self.ranks[own as usize]));
        }
        sync_cube();
        let token_lanes = comptime![cube.lanes.min(LANES_PER_TOKEN)];
        // Whole planes, as every lane takes part in a shuffle.
        let jobs =
            (len * token_lanes).div_ceil(comptime![cube.lanes].runtime()) * comptime![cube.lanes];
        for job in range_stepped(UNIT_POS, jobs, CUBE_DIM) {
            let rank = self.ranks[min(job / token_lanes, len - 1) as usize];
            let mut partial = Tally::zero();
            for other in range_stepped(job % token_lanes, len, token_lanes.runtime()) {
                let counts = u32::cast_from(self.ranks[other as usize] >= rank);
                partial.count += counts;
                partial.mass += self.masses[other as usize] * counts as u64;
            }
            let through = partial.inclusive_sum(token_lanes);
            if job % token_lanes == token_lanes - 1 && job / token_lanes < len {
                self.sorted_ranks[(through.count - 1) as usize] = rank;
                self.running_masses[(through.count - 1) as usize] = through.mass;
            }
        }
        sync_cube();
    }

    /// The sorted token at `position`, where `start` is ranked above the list.
    pub fn at(&self, position: u32, start: Tally) -> Found {
        let earlier = select(position > 0, self.running_masses[(max(position, 1) - 1) as usize], 0);
        Found {
            rank: self.sorted_ranks[position as usize],
            before: start.mass + earlier,
            through: start.mass + self.running_masses[position as usize],
        }
    }

    /// The first of `len` sorted tokens through which `start` plus the list meets `goal`, or else
    /// the last. Groups of `lanes` count those that fall short. The whole plane must call.
    pub fn locate(&self, len: u32, start: Tally, goal: Tally, #[comptime] lanes: u32) -> Found {
        let mut short = 0u32;
        for position in range_stepped(UNIT_POS % lanes, max(len, 1) - 1, lanes.runtime()) {
            let through =
                Tally { count: position + 1, mass: self.running_masses[position as usize] };
            short += u32::cast_from(!start.plus(through).meets(goal));
        }
        self.at(group_total(short, lanes), start)
    }
}
