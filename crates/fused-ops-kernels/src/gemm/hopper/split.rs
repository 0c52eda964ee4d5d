//! The reduction of split-K, through distributed shared memory. Such a cube has only one tile, so by now
//! its ring is free.

use super::{ring::Ring, schedule::split_rank, shape::Hopper};
use crate::common::{
    assembly::load_shared_words,
    blocks::CHUNK,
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
    let own = ring.base + UNIT_POS % GROUP_UNITS as u32 * CHUNK as u32;
    let (keeps, chunks) = (keeps_sums(plane, plan), comptime![sums.count / 4]);
    sync_cluster();
    if !keeps {
        let remote = in_cube(own, plane / 4);
        #[unroll]
        for chunk in 0..chunks {
            let mut words = Vector::<u32, Const<4>>::empty();
            #[unroll]
            for index in 0..4usize {
                words.insert(index, u32::reinterpret(sums.values[chunk * 4 + index]));
            }
            store_remote(remote + comptime![(chunk * GROUP_UNITS * CHUNK) as u32], words);
        }
    }
    sync_cluster();
    if keeps {
        #[unroll]
        for chunk in 0..chunks {
            let words = load_shared_words(own + comptime![(chunk * GROUP_UNITS * CHUNK) as u32]);
            #[unroll]
            for index in 0..4usize {
                sums.values[chunk * 4 + index] += f32::reinterpret(*words.index(index));
            }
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
fn store_remote(address: u32, words: Vector<u32, Const<4>>) {
    intrinsic!(|scope| {
        ptx!(scope, "st.shared::cluster.v4.b32 [$address], $words;", address, words).emit()
    })
}
