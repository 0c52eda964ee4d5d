//! Finds which item a piece of work belongs to, when only the device knows how many pieces each has.
//! Every group of lanes searches for itself, with an item a lane, so no launch has to go before.

use crate::common::reduce::{group_max, group_prefix_sum, uniform};
use cubecl::prelude::*;

/// Pieces are numbered through the items.
#[derive(CubeType, CubeTypeMut)]
pub struct Search {
    /// The item of the group's first lane.
    pub first: usize,
    /// The pieces of the items before that.
    before: u32,
}

#[derive(CubeType, CubeTypeMut)]
pub struct Piece {
    pub item: usize,
    /// Among its item's.
    pub number: usize,
    /// Its item's pieces, or 0 while it has not been found.
    pub count: usize,
}

#[cube]
impl Piece {
    pub fn missing() -> Piece {
        Piece { item: 0, number: 0, count: 0 }
    }
}

#[cube]
impl Search {
    pub fn start() -> Search {
        Search { first: 0, before: 0 }
    }

    pub fn own_item(&self, #[comptime] lanes: u32) -> usize {
        self.first + (UNIT_POS % lanes) as usize
    }

    /// Given the `count` of [`own_item`](Self::own_item), sets `piece` to number `wanted`, or else moves
    /// on to the next items. It never goes back. The whole plane must call.
    pub fn step(&mut self, count: u32, wanted: u32, piece: &mut Piece, #[comptime] lanes: u32) {
        let (earlier, all) = group_prefix_sum(count, lanes);
        let (all, place) = (uniform(all, lanes), wanted - self.before);
        if place < all {
            let is_own = place >= earlier && place < earlier + count;
            piece.item = shared(is_own, self.own_item(lanes) as u32, lanes);
            piece.number = shared(is_own, place - min(earlier, place), lanes);
            piece.count = shared(is_own, count, lanes);
        } else {
            self.first += comptime![lanes as usize];
            self.before += all;
        }
    }
}

/// The `value` of the one lane that `has_it`.
#[cube]
fn shared(has_it: bool, value: u32, #[comptime] lanes: u32) -> usize {
    uniform(group_max::<u32>(select(has_it, value, 0), lanes), lanes) as usize
}
