//! A row's settings, from its slot.

use super::{batch::Row, tally::join_words};
use crate::{
    common::weight::from_bits,
    sampling::slots::{layout::*, random::stream_bits, view::*},
};
use cubecl::prelude::*;

/// Gives `row` its slot and that slot's settings.
#[cube]
pub fn read_slot(slots: &Slots, row: &mut Row, #[comptime] truncates: bool) {
    row.slot = slots.of_row(row.index);
    let start = row.slot.start;
    row.temperature = from_bits(slots.words[start + TEMPERATURE]);
    let stream = join_words(slots.words[start + STREAM_LOW], slots.words[start + STREAM_HIGH]);
    row.random = stream_bits(stream, row.slot.step);
    if truncates {
        row.top_k = slots.words[start + TOP_K];
        row.top_p = from_bits(slots.words[start + TOP_P]);
        row.min_p_gap = from_bits(slots.words[start + MIN_P_GAP]);
    }
    if comptime![slots.has_entries] {
        row.chunks += row.slot.entries();
    }
}
