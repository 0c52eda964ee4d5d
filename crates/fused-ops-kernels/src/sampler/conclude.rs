//! The end of a step: hand out each row's token, and advance its slot.

use super::{layout::*, slots::*};
use crate::{
    parts::grid::grid_row,
    rows::whole_buffer,
    selection::{batch::*, scratch::*},
};
use cubecl::{prelude::*, server::Handle};

/// Where a step's results go: a packed 32-bit word for each row.
#[derive(Debug, Clone)]
pub struct DrawBuffers {
    /// The token ids.
    pub tokens: Handle,
    /// 1 for a flagged row, else 0.
    pub flags: Handle,
}

impl DrawBuffers {
    pub(crate) fn arg(&self, rows: usize) -> DrawsLaunch {
        DrawsLaunch::new(word_per_row(&self.tokens, rows), word_per_row(&self.flags, rows))
    }
}

pub(super) fn word_per_row(handle: &Handle, rows: usize) -> BufferArg {
    assert!(rows * size_of::<u32>() <= handle.size_in_used() as usize, "no room for {rows} rows");
    whole_buffer(handle, size_of::<u32>())
}

#[derive(CubeLaunch, CubeType)]
pub(crate) struct Draws {
    tokens: Box<[u32]>,
    flags: Box<[u32]>,
}

#[cube]
pub(super) fn flag(row: &Row, verdict: &Verdict) -> u32 {
    u32::cast_from(verdict.status == DEAD && !row.slot.is_padding())
}

/// For steps whose other launches still needed the slots as they were.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn conclude_later<F: Float, N: Size>(
    batch: &mut Batch<F, N>,
    draws: &mut Draws,
    #[define(F)] _dtype: ElemType,
) {
    let index = grid_row();
    if index >= batch.rows {
        terminate!();
    }
    let row = batch.row(index);
    let verdict = batch.verdict(&row);
    conclude::<F, N>(batch, &row, &verdict, draws);
}

/// The whole cube must call, with the same verdict.
#[cube]
pub(crate) fn conclude<F: Float, N: Size>(
    batch: &mut Batch<F, N>,
    row: &Row,
    verdict: &Verdict,
    draws: &mut Draws,
) {
    let vocab = batch.vocab;
    // Two rows that share a slot race, and must still stay in bounds.
    let token = min(verdict.token, vocab - 1);
    if UNIT_POS == 0 {
        draws.tokens[row.index] = token;
        draws.flags[row.index] = flag(row, verdict);
    }
    #[comptime]
    if let ComptimeOption::Some(slots) = &mut batch.slots {
        if verdict.status != DEAD {
            if comptime![slots.has_entries] {
                if slots.most_history > 0 {
                    remember(slots, &row.slot, token, vocab);
                }
            }
            if UNIT_POS == 0 {
                slots.words[row.slot.start + STEP] = row.slot.step + 1;
            }
        }
    }
}

// The current entries of the new and the forgotten token, and the latter's bias entry.
const OF_NEW: usize = 0;
const OF_FORGOTTEN: usize = 1;
const BIAS_OF_FORGOTTEN: usize = 2;
const NONE: u32 = u32::MAX;

/// Appends `token` to the history, forgetting the oldest token if it is full.
#[cube]
fn remember(slots: &mut Slots, slot: &Slot, token: u32, vocab: u32) {
    let full = slot.held == slots.most_history;
    let place = slots.history_entry(slot, slot.held);
    let forgotten = select(full, slots.words[place + TOKEN], NONE);

    let mut found = Shared::<[u32]>::new_slice(3usize);
    if UNIT_POS == 0 {
        found[OF_NEW] = NONE;
        found[OF_FORGOTTEN] = NONE;
        found[BIAS_OF_FORGOTTEN] = NONE;
    }
    sync_cube();
    for number in range_stepped(UNIT_POS, slot.entries(), CUBE_DIM) {
        let entry = slots.entry(slot, number);
        let (own, current) = (slots.words[entry + TOKEN], slots.words[entry + COUNT] != STALE);
        if own == token && current {
            found[OF_NEW] = number;
        }
        if own == forgotten && current {
            found[OF_FORGOTTEN] = number;
        }
        if own == forgotten && number < slot.biases {
            found[BIAS_OF_FORGOTTEN] = number;
        }
    }
    sync_cube();

    if UNIT_POS == 0 {
        let mut count = STALE.runtime();
        let mut bias = 0u32;
        if slot.penalises {
            count = 1;
            if found[OF_NEW] != NONE {
                let entry = slots.entry(slot, found[OF_NEW]);
                count += slots.words[entry + COUNT];
                bias = slots.words[entry + BIAS];
                slots.words[entry + COUNT] = STALE;
            } else {
                toggle_adjusted(slots, slot, token);
            }
            let was_output = u32::cast_from(slot.prompt == 0);
            if forgotten == token {
                count -= was_output;
            } else if forgotten < vocab && found[OF_FORGOTTEN] != NONE {
                if found[OF_FORGOTTEN] != slot.biases {
                    let entry = slots.entry(slot, found[OF_FORGOTTEN]);
                    slots.words[entry + COUNT] -= was_output;
                } else if found[BIAS_OF_FORGOTTEN] != NONE {
                    let entry = slots.entry(slot, found[BIAS_OF_FORGOTTEN]);
                    slots.words[entry + COUNT] = 0;
                } else {
                    toggle_adjusted(slots, slot, forgotten);
                }
            }
        }
        slots.words[place + TOKEN] = token;
        slots.words[place + COUNT] = count;
        slots.words[place + BIAS] = bias;
        if full {
            slots.words[slot.start + OLDEST] =
                select(slot.oldest + 1 < slot.held, slot.oldest + 1, 0);
            slots.words[slot.start + PROMPT] = max(slot.prompt, 1) - 1;
        } else {
            slots.words[slot.start + HELD] = slot.held + 1;
        }
    }
}

#[cube]
fn toggle_adjusted(slots: &mut Slots, slot: &Slot, token: u32) {
    slots.words[slot.start + HEADER_WORDS + (token / 32) as usize] ^= 1u32 << (token % 32);
}
