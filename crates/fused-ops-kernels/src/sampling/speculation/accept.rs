//! Goes along each chain until a draft fails, and advances the row's slot by the tokens that it emits.

use super::{chains::Chains, residual::*};
use crate::{
    common::{dependent_launch::await_earlier_kernels, grid::grid_row, variant::Variant},
    sampling::{
        Cause,
        selection::{
            batch::*,
            finish::{Draws, cause},
            scratch::INVALID,
        },
        slots::{layout::STEP, view::*},
    },
};
use cubecl::prelude::*;

/// A cube for each chain. `batch` has a row for each position, and so do the tokens of `draws`.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn accept_drafts<F: Float, N: Size>(
    batch: &Batch<F, N>,
    slots: &mut Slots,
    chains: &Chains,
    drafter: ComptimeOption<&DraftProbabilities>,
    draws: &mut Draws,
    counts: &mut [u32],
    #[comptime] _variant: Variant,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let index = grid_row();
    if index >= chains.rows {
        terminate!();
    }
    let (slot, count) = (slots.of_row(index), chains.count(index));
    let (first, first_draft) = (index * chains.positions(), index * chains.most as usize);
    let bad_draft = comptime![Cause::BadDraft as u32].runtime();
    let mut flag = select(chains.is_valid(index), 0, bad_draft);
    #[comptime]
    if let ComptimeOption::Some(drafter) = drafter {
        for position in 0..count {
            let is_valid =
                drafter.is_valid(first_draft + position as usize, chains.token(index, position));
            flag = select(is_valid, flag, bad_draft);
        }
    }
    flag = select(slot.is_out_of_range(), comptime![Cause::SlotOutOfRange as u32], flag);

    let mut emitted = 0u32;
    let mut last = 0u32;
    let mut goes_on = slot.status == LIVE && flag == 0;
    while goes_on {
        let row = batch.row(first + emitted as usize);
        let result = batch.result(&row);
        if result.status == INVALID {
            // A later position is the first of the next step, which flags it then.
            flag = select(emitted == 0, cause(&row, &result), 0);
            goes_on = false;
        } else {
            let draft = chains.token(index, emitted);
            last = min(result.token, batch.vocab - 1);
            goes_on = emitted < count && last == draft;
            #[comptime]
            if let ComptimeOption::Some(drafter) = drafter {
                if emitted < count {
                    let number = first_draft + emitted as usize;
                    goes_on = accepts::<F, N>(batch, &row, drafter, number, draft);
                    if goes_on {
                        last = draft;
                    } else {
                        let replacement = draw_residual::<F, N>(batch, &row, drafter, number);
                        last = select(replacement == NO_TOKEN, last, replacement);
                    }
                }
            }
            goes_on = goes_on && !chains.is_end(last);
            emitted += 1;
        }
    }

    if UNIT_POS == 0 {
        for position in 0..chains.most + 1 {
            let token = select(position + 1 == emitted, last, chains.token(index, position));
            draws.tokens[first + position as usize] = select(position < emitted, token, NO_TOKEN);
        }
        draws.flags[index] = select(slot.is_padding(), 0, min(flag, draws.largest_flag));
        counts[index] = emitted;
        if emitted > 0 {
            slots.words[slot.start + STEP] = slot.step + emitted;
        }
    }
    chains.record(index, emitted, last, slots, index);
}
