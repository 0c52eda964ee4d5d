//! Chunked prefill: which tokens of which prompts a step takes, and what the model is given for them.

use super::{
    DecodeStep,
    maker::StepMaker,
    sequences::{Row, Sequences},
};
use crate::{ops::attention::Pages, support::from_host::ints};
use burn::tensor::{DType, Device, Int, Tensor};
use std::ops::Range;

/// The host's record counts its tokens as cached from the start, so that its prompts can share pages
/// with each other. It must be [kept](Self::keep) or [undone](Self::undo).
pub struct Chunk {
    parts: Vec<Part>,
}

struct Part {
    row: usize,
    /// The tokens that the row still has if the chunk fails.
    cached: usize,
    positions: Range<usize>,
}

impl Chunk {
    pub fn next(sequences: &mut Sequences) -> Self {
        let (mut budget, mut parts) = (sequences.config.prefill_tokens, Vec::new());
        for row in sequences.prefilling.clone() {
            if budget == 0 {
                break;
            }
            let Row { cached, ref tokens, .. } = sequences.rows[row];
            let last = tokens.len() - 1;
            let shared = share_prefix(sequences, row);
            let (start, cached) = shared.map_or((cached, cached), |shared| (shared, 0));
            sequences.paging.reserve(row, last.min(start + budget));
            let end = last.min(start + budget).min(sequences.paging.room(row));
            (sequences.rows[row].cached, sequences.rows[row].stale.pages) = (end, true);
            budget -= end - start;
            parts.push(Part { row, cached, positions: start..end });
        }
        Self { parts }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.iter().all(|part| part.positions.is_empty())
    }

    pub fn keep(self, sequences: &mut Sequences) {
        let Sequences { rows, paging, prefilling, .. } = sequences;
        self.parts.iter().for_each(|part| paging.slide(part.row, part.positions.end));
        prefilling.retain(|&row| rows[row].cached + 1 < rows[row].tokens.len());
    }

    pub fn undo(self, sequences: &mut Sequences) {
        for Part { row, cached, .. } in self.parts {
            sequences.rows[row].cached = cached;
            if sequences.paging.hands_out() {
                sequences.paging.truncate(row, cached);
            }
        }
    }

    pub fn step(&self, sequences: &Sequences, maker: &StepMaker, device: &Device) -> DecodeStep {
        let page_size = sequences.config.page_size;
        let tokens = || {
            self.parts
                .iter()
                .flat_map(|part| part.positions.clone().map(|position| (part.row, position)))
        };
        let ends = self.parts.iter().scan(0, |end, part| {
            *end += part.positions.len();
            Some(*end)
        });
        let starts = words([0].into_iter().chain(ends), device);
        let lengths = self.parts.iter().map(|part| part.positions.end);
        let width = lengths.clone().fold(0, usize::max).div_ceil(page_size);
        let lengths = words(lengths, device);

        let addresses = sequences.paging.tables.iter().map(|table| {
            let slot = |(row, position): (usize, usize)| {
                table.of(row)[position / page_size] as usize * page_size + position % page_size
            };
            let padded = |part: &Part| {
                let pages = table.of(part.row).iter().map(|&page| page as i32);
                pages.chain(std::iter::repeat(-1)).take(width)
            };
            let entries = self.parts.iter().flat_map(padded).collect();
            let pages =
                Pages::new(ints(entries, [self.parts.len(), width], device), lengths.clone());
            (words(tokens().map(slot), device), pages.with_starts(starts.clone()))
        });
        let ids = tokens().map(|(row, position)| sequences.rows[row].tokens[position] as usize);
        maker.make([words(ids, device), words(tokens().map(|token| token.1), device)], addresses)
    }
}

/// For a warm-up: a prompt of `tokens` that has no pages, and so changes no cache.
pub fn blank_step(
    tokens: usize,
    sequences: &Sequences,
    maker: &StepMaker,
    device: &Device,
) -> DecodeStep {
    let full = |len: usize, value: i32| Tensor::<1, Int>::full([len], value, (device, DType::I32));
    let table = full(sequences.config.max_pages, -1).unsqueeze();
    let pages = Pages::new(table, words([tokens], device)).with_starts(words([0, tokens], device));
    let addresses = vec![(full(tokens, -1), pages); sequences.paging.tables.len()];
    maker.make([full(tokens, 0), full(tokens, 0)], addresses)
}

/// Gives `row` the full pages of the longest prefix that another row has cached, if that is more than it
/// has, and returns its length.
fn share_prefix(sequences: &mut Sequences, row: usize) -> Option<usize> {
    let Row { cached, tokens, .. } = &sequences.rows[row];
    let donors = (0..sequences.rows.len()).filter(|&donor| sequences.rows[donor].cached > *cached);
    let offers =
        donors.map(|donor| (sequences.shared_prefix(donor, &tokens[..tokens.len() - 1]), donor));
    let (len, donor) = offers.max().filter(|(len, _)| len > cached)?;
    sequences.paging.share(row, donor, len);
    Some(len)
}

fn words(values: impl IntoIterator<Item = usize>, device: &Device) -> Tensor<1, Int> {
    let words: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
    let len = words.len();
    ints(words, [len], device)
}
