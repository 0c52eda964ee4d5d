//! Gives each position a slot as it would be had the drafts before it been emitted.

use super::chains::Chains;
use crate::{
    common::{dependent_launch::await_earlier_kernels, grid::grid_row, variant::Variant},
    sampling::slots::{layout::*, view::Slots},
};
use cubecl::prelude::*;

/// A cube for each position. A row with no slot copies slot 0, so every copy is one that kernels may
/// index by.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn fork_slots(
    slots: &Slots,
    forks: &mut Slots,
    chains: &Chains,
    #[comptime] _variant: Variant,
) {
    await_earlier_kernels();
    let index = grid_row();
    let (row, position) = (index / chains.positions(), (index % chains.positions()) as u32);
    if row >= chains.rows {
        terminate!();
    }
    let (slot, start) = (slots.of_row(row), index * forks.slot_words);
    // Nothing reads the history of a slot with no penalty.
    let entries = select(slot.penalises(), slots.most_biases + slot.history_len, slot.biases);
    let words = slots.entries_start + entries as usize * ENTRY_WORDS;
    for word in range_stepped(UNIT_POS as usize, words, CUBE_DIM as usize) {
        let steps = select(word == STEP, position, 0);
        forks.words[start + word] = slots.words[slot.start + word] + steps;
    }
    let count = select(slot.penalises() && position <= chains.count(row), position, 0);
    chains.record(row, count, chains.token(row, max(position, 1) - 1), forks, index);
}
