//! The end of a step: writes each row's token, and advances its slot.

use super::{batch::*, rank::NAN_KEY, scratch::*};
use crate::{
    common::per_row::word_per_row,
    sampling::slots::{history::append_to_history, layout::STEP},
};
use cubecl::{prelude::*, server::Handle};

/// Why a row is flagged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Cause {
    Nan = 1,
    NoTokenLeft,
    HistoryOverflowed,
    SlotOutOfRange,
    BadDraft,
}

/// Where a step's results go: a packed 32-bit word for each row.
#[derive(Debug, Clone)]
pub struct DrawBuffers {
    /// The token ids.
    pub tokens: Handle,
    /// 1 for a flagged row, else 0.
    pub flags: Handle,
    /// Gives a flagged row its [`Cause`] in place of 1.
    pub gives_causes: bool,
}

impl DrawBuffers {
    pub(crate) fn arg(&self, rows: usize) -> DrawsLaunch {
        self.arg_for([rows; 2])
    }

    /// With room for so many tokens and flags.
    pub(crate) fn arg_for(&self, [tokens, flags]: [usize; 2]) -> DrawsLaunch {
        let (tokens, flags) =
            (word_per_row(&self.tokens, tokens), word_per_row(&self.flags, flags));
        DrawsLaunch::new(tokens, flags, if self.gives_causes { u32::MAX } else { 1 })
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Draws {
    pub tokens: Box<[u32]>,
    pub flags: Box<[u32]>,
    pub largest_flag: u32,
}

#[cube]
pub fn flag(row: &Row, result: &RowResult) -> u32 {
    u32::cast_from(result.status == INVALID && !row.slot.is_padding())
}

#[cube]
pub fn cause(row: &Row, result: &RowResult) -> u32 {
    let (nan, empty) = (comptime![Cause::Nan as u32], comptime![Cause::NoTokenLeft as u32]);
    let mut cause = select(result.maximum == NAN_KEY, nan, empty);
    cause = select(row.slot.has_overflowed(), comptime![Cause::HistoryOverflowed as u32], cause);
    select(row.slot.is_out_of_range(), comptime![Cause::SlotOutOfRange as u32], cause)
}

/// The whole cube must call, with the same `result`.
#[cube]
pub fn finish_row<F: Float, N: Size>(
    batch: &mut Batch<F, N>,
    row: &Row,
    result: &RowResult,
    draws: &mut Draws,
) {
    let vocab = batch.vocab;
    // Two rows that share a slot race, and must still stay in bounds.
    let token = min(result.token, vocab - 1);
    if UNIT_POS == 0 {
        draws.tokens[row.index] = token;
        draws.flags[row.index] = flag(row, result) * min(cause(row, result), draws.largest_flag);
    }
    #[comptime]
    if let ComptimeOption::Some(slots) = &mut batch.slots {
        if result.status != INVALID {
            if comptime![slots.has_entries] {
                if slots.most_history > 0 {
                    append_to_history(slots, &row.slot, token, vocab);
                }
            }
            if UNIT_POS == 0 {
                slots.words[row.slot.start + STEP] = row.slot.step + 1;
            }
        }
    }
}
