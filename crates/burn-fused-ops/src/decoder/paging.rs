//! A decoder's page tables: one for the caches that keep every token, and one for those with a sliding
//! window. The user's pages are the same in both. Those that the decoder hands out are not.

use super::{DecoderConfig, pages::PageTable};
use crate::support::error::{Error, require};

#[derive(Debug)]
pub struct Paging {
    /// The full caches', and then any windowed caches'.
    pub tables: Vec<PageTable>,
    /// The longest sliding window.
    window: Option<usize>,
    page_size: usize,
    max_pages: usize,
    /// Whether the decoder hands out the pages. Its first sequence decides, as it cannot know which
    /// pages a user has put aside.
    hands_out: Option<bool>,
}

impl Paging {
    pub fn new(config: &DecoderConfig, window: Option<usize>) -> Self {
        let DecoderConfig { page_size, max_pages, sampler, .. } = *config;
        let tables = (0..1 + window.iter().len()).map(|_| PageTable::new(sampler.slots)).collect();
        Self { tables, window, page_size, max_pages, hands_out: None }
    }

    pub fn hands_out(&self) -> bool {
        self.hands_out == Some(true)
    }

    /// Whether a row could get another page.
    pub fn can_hand_out(&self) -> bool {
        self.hands_out() && self.tables.iter().all(|table| table.free() > 0)
    }

    pub fn require_mode(&self, hands_out: bool) -> Result<(), Error> {
        let [wanted, found] = if hands_out {
            ["your own, as this decoder's earlier sequences had", "none"]
        } else {
            ["none, as this decoder hands them out", "your own"]
        };
        require(self.hands_out != Some(!hands_out), "pages", wanted, found)
    }

    /// Refuses pages of the user's that a row cannot have, or a cache lacks.
    pub fn require_in_range(&self, pages: &[u32]) -> Result<(), Error> {
        let most = self.max_pages;
        require(pages.len() <= most, "pages", format_args!("at most {most}"), pages.len())?;
        let cached = self.tables.iter().map(PageTable::capacity).fold(usize::MAX, usize::min);
        require_below(pages, cached)
    }

    /// Refuses a prompt of `tokens` that would never get its pages.
    pub fn require_room_for(&self, tokens: usize) -> Result<(), Error> {
        let (pages, full) = (tokens.div_ceil(self.page_size), self.tables[0].capacity());
        let most = self.max_pages.min(full) * self.page_size;
        let limit = if full < self.max_pages { "the caches hold" } else { "max_pages hold" };
        require(
            tokens <= most,
            "prompt",
            format_args!("at most the {most} tokens that {limit}"),
            tokens,
        )?;
        let (Some(window), Some(table)) = (self.window, self.tables.get(1)) else { return Ok(()) };
        let needed = pages.min((window - 1).div_ceil(self.page_size) + 1);
        let wanted = format_args!("at least {needed} in each cache with a sliding window");
        require(needed <= table.capacity(), "pages", wanted, table.capacity())
    }

    /// Takes the pages that each table's caches now have.
    pub fn set_capacities(&mut self, capacities: [usize; 2]) {
        self.tables.iter_mut().zip(capacities).for_each(|(table, pages)| table.set_capacity(pages));
    }

    /// Refuses caches that lack a page which one of `rows` holds.
    pub fn require_cached(&self, rows: usize) -> Result<(), Error> {
        self.tables.iter().try_for_each(|table| {
            (0..rows).try_for_each(|row| {
                require_below(&table.of(row)[table.released(row)..], table.capacity())
            })
        })
    }

    /// Gives the row pages of the user's.
    pub fn assign(&mut self, row: usize, pages: &[u32]) {
        self.hands_out = Some(false);
        self.tables.iter_mut().for_each(|table| table.set(row, pages));
    }

    /// The row keeps the pages of its first `tokens`, and will be handed the rest.
    pub fn hand_out(&mut self, row: usize, tokens: usize) {
        self.hands_out = Some(true);
        self.truncate(row, tokens);
    }

    /// Keeps only the pages of the row's first `tokens`.
    pub fn truncate(&mut self, row: usize, tokens: usize) {
        self.tables
            .iter_mut()
            .for_each(|table| table.truncate(row, tokens.div_ceil(self.page_size)));
    }

    /// The tokens that the row's pages have room for.
    pub fn room(&self, row: usize) -> usize {
        self.tables[0].of(row).len() * self.page_size
    }

    /// Hands out what pages it can, until the row has room for `tokens`. Returns whether it got any.
    pub fn reserve(&mut self, row: usize, tokens: usize) -> bool {
        let held = self.tables[0].of(row).len();
        let free = self.tables.iter().map(PageTable::free).fold(usize::MAX, usize::min);
        let len = tokens.div_ceil(self.page_size).min(self.max_pages).min(held + free);
        let grows = self.hands_out() && len > held;
        if grows {
            self.tables.iter_mut().for_each(|table| table.grow(row, len));
        }
        grows
    }

    /// Takes back the pages that no token from the page of `position` on will see. Another sequence can
    /// then go on from the start of that page.
    pub fn slide(&mut self, row: usize, position: usize) {
        let (count, hands_out) =
            (self.unseen_pages(position - position % self.page_size), self.hands_out());
        if let Some(table) = self.tables.get_mut(1).filter(|_| hands_out) {
            table.release_first(row, count);
        }
    }

    /// Whether `donor` still has what the token at `position` sees.
    pub fn can_share(&self, donor: usize, position: usize) -> bool {
        let is_held = |table: &PageTable| table.released(donor) <= self.unseen_pages(position);
        self.hands_out() && self.tables.get(1).is_none_or(is_held)
    }

    /// Gives `row` the pages of the first `tokens` of `donor`, which fill them.
    pub fn share(&mut self, row: usize, donor: usize, tokens: usize) {
        for table in &mut self.tables {
            let pages = table.of(donor)[..tokens / self.page_size].to_vec();
            table.set(row, &pages);
        }
    }

    fn unseen_pages(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / self.page_size)
    }
}

fn require_below(pages: &[u32], cached: usize) -> Result<(), Error> {
    pages.iter().try_for_each(|&page| {
        require((page as usize) < cached, "pages", format_args!("ids below {cached}"), page)
    })
}
