//! The reduction of split-K, through distributed shared memory. Such a cube has only one tile, so by now
//! its ring is free.

use super::{ring::Ring, schedule::split_rank, shape::Hopper};
use crate::common::{
    assembly::load_shared,
    extension::ptx::ptx,
    hopper::{
        barrier::sync_cluster,
        wgmma::{Accumulators, GROUP_UNITS},
    },
};
use cubecl::{intrinsic, prelude::*};

/// Whether the consumer `plane` is in the warpgroup whose tokens this cube stores.
#[cube]
pub fn keeps_sums(plane: u32, #[comptime] plan: Hopper) -> bool {
    comptime![!plan.splits].runtime() || plane as usize / 4 == split_rank(plan)
}

/// Adds the other cube's sums to those that this one [keeps](keeps_sums). Every consumer must call,
/// and every producer must call [`await_reduction`].
#[cube]
pub fn reduce(sums: &mut Accumulators, ring: &Ring, plane: u32, #[comptime] plan: Hopper) {
    let (own, keeps) = (ring.base + UNIT_POS % GROUP_UNITS as u32 * 4, keeps_sums(plane, plan));
    sync_cluster();
    if !keeps {
        let remote = in_cube(own, plane / 4);
        #[unroll]
        for index in 0..comptime![sums.count] {
            store_remote(remote + comptime![(index * GROUP_UNITS * 4) as u32], sums.values[index]);
        }
    }
    sync_cluster();
    if keeps {
        #[unroll]
        for index in 0..comptime![sums.count] {
            sums.values[index] += load_shared(own + comptime![(index * GROUP_UNITS * 4) as u32]);
        }
    }
}

#[cube]
pub fn await_reduction() {
    sync_cluster();
    sync_cluster();
}

#[cube]
fn in_cube(address: u32, rank: u32) -> u32 {
    intrinsic!(|scope| {
        ptx!(scope, "mapa.shared::cluster.u32 $out, $address, $rank;", address, rank).returning()
    })
}

#[cube]
fn store_remote(address: u32, value: f32) {
    intrinsic!(|scope| {
        ptx!(scope, "st.shared::cluster.f32 [$address], $value;", address, value).emit()
    })
}
