//! What every selection kernel is given, and the settings of one row.

use super::{rank::*, scratch::unmodified_words, settings::read_slot};
use crate::{
    common::{CubeShape, PerRow, per_row::RowValues, variant::Variant, weight::*},
    sampling::slots::view::{Slot, Slots},
};
use cubecl::prelude::*;

/// What is fixed when a kernel is compiled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KernelConfig {
    /// The cube that works on one row.
    pub cube: CubeShape,
    /// The summaries of a row are read as a table of this many columns and levels.
    pub columns: u32,
    pub levels: u32,
    /// Whether a row may have far fewer levels than that, as its history is seldom full.
    pub has_entries: bool,
    /// The bins of a row's first histogram.
    pub bins: u32,
    /// Whether rows may have min-p, top-k or top-p.
    pub truncates: bool,
    /// Whether a token is chosen.
    pub draws: bool,
    /// Whether a later launch reads the pivot and the kept mass.
    pub needs_pivot: bool,
    /// Whether each row is also taken unmodified.
    pub unmodified: bool,
    /// Whether the best tokens of that are listed.
    pub lists: bool,
}

/// One bit a token, set where the token is allowed.
#[derive(CubeLaunch, CubeType)]
pub struct Grammar {
    pub words: Box<[u32]>,
    pub stride: usize,
}

/// The mask's settings. Which of them are given is known only at run time, so that one set of
/// kernels serves all three ways to call it.
#[derive(CubeLaunch, CubeType)]
pub struct Filters {
    top_k: RowValues<i32>,
    top_p: RowValues<f32>,
    has_top_k: u32,
    has_top_p: u32,
}

impl Filters {
    /// One that is missing binds the other's buffer, and ignores it.
    pub fn arg(
        top_k: Option<&PerRow>,
        top_p: Option<&PerRow>,
        rows: usize,
    ) -> Option<FiltersLaunch> {
        let (has_top_k, has_top_p) = (top_k.is_some().into(), top_p.is_some().into());
        let (top_k, top_p) = top_k.or(top_p).zip(top_p.or(top_k))?;
        Some(FiltersLaunch::new(top_k.arg(rows), top_p.arg(rows), has_top_k, has_top_p))
    }
}

#[derive(CubeLaunch, CubeType)]
pub struct Batch<F: Float, N: Size> {
    /// First, so that an op in place can alias it as buffer 0.
    pub logits: Box<[Vector<F, N>]>,
    pub scratch: Box<[u32]>,
    pub filters: ComptimeOption<Filters>,
    pub slots: ComptimeOption<Slots>,
    pub grammar: ComptimeOption<Grammar>,
    pub rows: usize,
    pub vocab: u32,
    /// In vectors.
    pub logits_stride: usize,
    pub scratch_stride: usize,
    /// The chunks of adjacent logits. Each later chunk is one biased or penalised token.
    pub dense_chunks: u32,
    pub most_chunks: u32,
    #[cube(comptime)]
    pub config: KernelConfig,
    #[cube(comptime)]
    _variant: Variant,
}

/// A row's offsets and settings. Without slots or filters it is the plain softmax.
#[derive(CubeType)]
pub struct Row {
    pub index: usize,
    pub scratch: usize,
    pub chunks: u32,
    /// The chunks that its scratch has room for.
    pub most_chunks: u32,
    /// Whether it ignores the grammar and the slots.
    pub is_unmodified: bool,
    pub slot: Slot,
    pub temperature: f32,
    /// 0 is off.
    pub top_k: u32,
    /// 1 or more is off.
    pub top_p: f32,
    /// `-ln(min_p)`; negative is off.
    pub min_p_gap: f32,
    pub random: u64,
}

#[cube]
impl<F: Float, N: Size> Batch<F, N> {
    pub fn row(&self, index: usize) -> Row {
        let mut row = Row {
            index,
            scratch: index * self.scratch_stride,
            chunks: self.dense_chunks,
            most_chunks: self.most_chunks,
            is_unmodified: false,
            slot: Slot::none(),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p_gap: -1.0f32,
            random: 0,
        };
        if comptime![self.config.unmodified] {
            row.scratch += unmodified_words(self.dense_chunks as usize);
        }
        #[comptime]
        if let ComptimeOption::Some(filters) = &self.filters {
            row.top_k = max(filters.top_k.at(index), 0) as u32 * filters.has_top_k;
            let p = filters.top_p.at(index);
            let is_off = filters.has_top_p == 0 || u32::reinterpret(p) & !SIGN_BIT > INFINITY_BITS;
            row.top_p = select(is_off, 1.0, p);
        }
        #[comptime]
        if let ComptimeOption::Some(slots) = &self.slots {
            read_slot(slots, &mut row, comptime![self.config.truncates]);
        }
        row.top_k = select(row.top_k < self.vocab, row.top_k, 0);
        row
    }

    /// Turns `row` into the plain softmax of its logits, if `wanted`. A branch here would cost registers.
    pub fn make_unmodified(&self, row: &mut Row, wanted: bool) {
        row.is_unmodified = wanted;
        row.scratch = select(wanted, row.index * self.scratch_stride, row.scratch);
        if comptime![self.config.has_entries] {
            row.chunks = select(wanted, self.dense_chunks, row.chunks);
            row.most_chunks = select(wanted, self.dense_chunks, row.most_chunks);
        }
        row.temperature = select(wanted, 1.0, row.temperature);
        row.top_k = select(wanted, 0, row.top_k);
        row.top_p = select(wanted, 1.0, row.top_p);
        row.min_p_gap = select(wanted, -1.0f32, row.min_p_gap);
    }
}

#[cube]
impl Row {
    pub fn is_greedy(&self) -> bool {
        is_zero(self.temperature)
    }

    pub fn has_top_p(&self) -> bool {
        self.top_p < 1.0
    }

    /// Whether top-p, or the draw, is over the whole row. Its mass then comes from the scan.
    pub fn uses_full_mass(&self) -> bool {
        !self.is_greedy() && self.top_k == 0 && self.min_p_gap < 0.0
    }

    pub fn is_unfiltered(&self) -> bool {
        self.uses_full_mass() && !self.has_top_p()
    }

    /// The lowest key that min-p keeps.
    pub fn min_p_floor(&self, maximum: f32) -> u32 {
        let limit = self.min_p_gap * self.temperature;
        let nearest = key_below(maximum, limit);
        let floor = nearest + u32::cast_from(gap(value_of(nearest), maximum) > limit);
        select(self.min_p_gap < 0.0, LOWEST, floor)
    }
}
