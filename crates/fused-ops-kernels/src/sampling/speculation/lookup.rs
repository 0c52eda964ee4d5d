//! Prompt lookup: drafts are what followed an earlier occurrence of a history's last n-gram.

use crate::{
    common::{
        CubeShape, Hardware, Refusal, dependent_launch::await_earlier_kernels,
        dry_run::launch_or_collect, grid::*, per_row::word_per_row, reduce::Reducer,
        variant::Variant,
    },
    sampling::{
        SlotMap,
        slots::{layout::TOKEN, view::*},
    },
};
use cubecl::{prelude::*, server::Handle};

/// A longer match counts as one of this many tokens.
pub const MAX_NGRAM: usize = 8;
/// Those of a place in the longest history.
const PLACE_BITS: u32 = 24;

/// Writes packed i32 `[rows, most]` tokens, and how many of them each row has. The rest are -1.
pub fn look_up(
    client: &Client,
    slots: SlotMap<'_>,
    [rows, most]: [usize; 2],
    [tokens, counts]: [&Handle; 2],
) -> Result<(), Refusal> {
    let (hardware, layout) = (Hardware::of(client), slots.state.layout);
    assert!(layout.history < 1 << PLACE_BITS, "too long a history");
    let cube = hardware.cube_shape_near(if layout.history > 4096 { 1024 } else { 128 });
    let addresses = hardware.addresses(layout.words().max(rows * most))?;
    // SAFETY: each argument has checked its buffer, and the kernel reads only within a slot's history.
    unsafe {
        launch_or_collect!(look_up_drafts(
            client,
            row_grid(rows, 1),
            cube.dim(),
            addresses,
            slots.arg(rows, layout.vocab),
            word_per_row(tokens, rows * most),
            word_per_row(counts, rows),
            rows,
            most as u32,
            layout.vocab as u32,
            cube,
            Variant::of([slots.rows.is_some()]),
        ));
    }
    Ok(())
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
fn look_up_drafts(
    slots: &Slots,
    tokens: &mut [u32],
    counts: &mut [u32],
    rows: usize,
    most: u32,
    vocab: u32,
    #[comptime] cube: CubeShape,
    #[comptime] _variant: Variant,
) {
    await_earlier_kernels();
    let row = grid_row();
    if row >= rows {
        terminate!();
    }
    let slot = slots.of_row(row);
    let len = select(slot.status == LIVE, slot.history_len, 0);
    // The longest match ranks first, and then the newest.
    let mut own_best = 0u32;
    for end in range_stepped(UNIT_POS + 1, len, CUBE_DIM) {
        let mut matched = 0u32;
        let mut limit = min(end, MAX_NGRAM as u32);
        while matched < limit {
            if token_at(slots, &slot, end - 1 - matched)
                == token_at(slots, &slot, len - 1 - matched)
            {
                matched += 1;
            } else {
                limit = 0;
            }
        }
        own_best = max(own_best, select(matched > 0, matched << PLACE_BITS | end, 0));
    }
    let mut reducer = Reducer::<u32>::new(cube);
    let end = reducer.max(own_best) % (1u32 << PLACE_BITS);

    if UNIT_POS == 0 {
        let mut count = 0u32;
        for position in 0..most {
            let mut token = u32::MAX.runtime();
            if end > 0 && count == position {
                // Drafts that reach the end of the history repeat themselves, as the text has.
                token = token_at(slots, &slot, end + position % (len - end));
            }
            count += u32::cast_from(token < vocab);
            tokens[row * most as usize + position as usize] =
                select(token < vocab, token, u32::MAX);
        }
        counts[row] = count;
    }
}

#[cube]
fn token_at(slots: &Slots, slot: &Slot, age: u32) -> u32 {
    slots.words[slots.history_entry(slot, age) + TOKEN]
}
