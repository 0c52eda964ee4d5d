//! The slots as a kernel reads them.

use super::layout::*;
use crate::common::per_row::RowValues;
use cubecl::prelude::*;

pub const LIVE: u32 = 0;
pub const PADDING: u32 = 1;
pub const OUT_OF_RANGE: u32 = 2;

#[derive(CubeLaunch, CubeType)]
pub struct Slots {
    pub words: Box<[u32]>,
    /// Each row's slot. Without it, row `i` has slot `i`.
    pub map: ComptimeOption<RowValues<i32>>,
    pub count: u32,
    pub slot_words: usize,
    pub entries_start: usize,
    pub most_biases: u32,
    pub most_history: u32,
    #[cube(comptime)]
    pub has_entries: bool,
}

/// A row's slot. A row with none reads slot 0, and is then marked invalid.
#[derive(CubeType, CubeTypeMut)]
pub struct Slot {
    pub start: usize,
    pub status: u32,
    pub step: u32,
    pub biases: u32,
    pub penalties: u32,
    pub history_len: u32,
    pub oldest: u32,
    pub prompt: u32,
}

#[cube]
impl Slot {
    /// The slot of a row that needs none.
    pub fn none() -> Slot {
        Slot {
            start: 0,
            status: LIVE,
            step: 0,
            biases: 0,
            penalties: 0,
            history_len: 0,
            oldest: 0,
            prompt: 0,
        }
    }

    pub fn is_live(&self) -> bool {
        self.status == LIVE && !self.has_overflowed()
    }

    pub fn is_out_of_range(&self) -> bool {
        self.status == OUT_OF_RANGE
    }

    pub fn has_overflowed(&self) -> bool {
        self.penalties & OVERFLOWED != 0
    }

    pub fn penalises(&self) -> bool {
        self.penalties & PENALISES != 0
    }

    pub fn is_padding(&self) -> bool {
        self.status == PADDING
    }

    /// The entries that may be current.
    pub fn entries(&self) -> u32 {
        self.biases + select(self.penalises(), self.history_len, 0)
    }
}

#[cube]
impl Slots {
    pub fn of_row(&self, row: usize) -> Slot {
        let mut id = row as u32;
        #[comptime]
        if let ComptimeOption::Some(map) = &self.map {
            id = u32::reinterpret(map.at(row));
        }
        let (start, mut slot) =
            (select(id < self.count, id, 0) as usize * self.slot_words, Slot::none());
        slot.start = start;
        slot.status = select(id < self.count, LIVE, select(id == u32::MAX, PADDING, OUT_OF_RANGE));
        slot.step = self.words[start + STEP];
        if comptime![self.has_entries] {
            slot.biases = self.words[start + BIASES];
            slot.penalties = self.words[start + PENALTIES];
            slot.history_len = self.words[start + HISTORY_LEN];
            slot.oldest = self.words[start + OLDEST];
            slot.prompt = self.words[start + PROMPT];
        }
        slot
    }

    /// The bitmap's word for `token`, which is in the vocabulary.
    pub fn adjusted_word(&self, slot: &Slot, token: u32) -> u32 {
        if comptime![self.has_entries] {
            self.words[slot.start + HEADER_WORDS + (token / 32) as usize]
        } else {
            0u32.runtime()
        }
    }

    /// Where the history's token of `age` is, or would go. Age 0 is the oldest.
    pub fn history_entry(&self, slot: &Slot, age: u32) -> usize {
        let position = slot.oldest + age;
        let wrapped = position - select(position >= self.most_history, self.most_history, 0);
        slot.start + self.entries_start + (self.most_biases + wrapped) as usize * ENTRY_WORDS
    }

    /// Where entry `number` is, counting the biases and then the history from its oldest. That
    /// order does not depend on the capacities, nor on whether the request was resumed.
    pub fn entry(&self, slot: &Slot, number: u32) -> usize {
        let bias = slot.start + self.entries_start + number as usize * ENTRY_WORDS;
        let history = self.history_entry(slot, max(number, slot.biases) - slot.biases);
        select(number < slot.biases, bias, history)
    }
}
