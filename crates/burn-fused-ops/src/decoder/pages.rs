//! Which rows hold each page, so that no row writes to a page that another uses, and which are free.

use crate::support::error::{Error, require};
use std::collections::{HashMap, HashSet};

/// Stands for a page that has left a sliding window. It is -1 on the device.
const RELEASED: u32 = u32::MAX;

#[derive(Debug)]
pub struct PageTable {
    rows: Vec<Vec<u32>>,
    /// Each row that has the page, and its place there.
    holders: HashMap<u32, Vec<(usize, usize)>>,
    /// The pages that all its caches have.
    capacity: usize,
    /// No page from here on has been handed out.
    untouched: usize,
    /// Those that were, and have come back.
    returned: Vec<u32>,
}

impl PageTable {
    pub fn new(rows: usize) -> Self {
        let (rows, holders) = (vec![Vec::new(); rows], HashMap::new());
        Self { rows, holders, capacity: 0, untouched: 0, returned: Vec::new() }
    }

    pub fn of(&self, row: usize) -> &[u32] {
        &self.rows[row]
    }

    /// Refuses `pages` for `row` if one comes twice, or is shared and not full. `full` gives the pages
    /// of a row that it will never write again. The row keeps its first `kept`, which were checked.
    pub fn check(
        &self,
        row: usize,
        pages: &[u32],
        kept: usize,
        full: impl Fn(usize) -> usize,
    ) -> Result<(), Error> {
        let mut seen = HashSet::new();
        for (place, &page) in pages.iter().enumerate().skip(kept) {
            let holders = self.holders.get(&page).map_or(&[][..], Vec::as_slice);
            let is_kept = holders.iter().any(|&(holder, at)| holder == row && at < kept);
            require(
                seen.insert(page) && !is_kept,
                "pages",
                "each once",
                format_args!("{page} twice"),
            )?;
            for &(other, at) in holders.iter().filter(|&&(holder, _)| holder != row) {
                require(
                    place < full(row) && at < full(other),
                    "pages",
                    "only full pages shared between rows",
                    format_args!("page {page}, which row {other} has too"),
                )?;
            }
        }
        Ok(())
    }

    /// The pages at the start of `pages` that `row` has in the same places.
    pub fn common(&self, row: usize, pages: &[u32]) -> usize {
        self.rows[row].iter().zip(pages).take_while(|(old, new)| old == new).count()
    }

    pub fn set(&mut self, row: usize, pages: &[u32]) {
        let kept = self.common(row, pages);
        self.truncate(row, kept);
        pages[kept..].iter().for_each(|&page| self.push(row, page));
    }

    pub fn truncate(&mut self, row: usize, len: usize) {
        while self.rows[row].len() > len {
            self.release(row, self.rows[row].len() - 1);
            self.rows[row].pop();
        }
    }

    /// Gives up the row's first `count` pages, and keeps the others in their places.
    pub fn release_first(&mut self, row: usize, count: usize) {
        (self.released(row)..count).for_each(|place| self.release(row, place));
    }

    /// How many of the row's first pages it has given up.
    pub fn released(&self, row: usize) -> usize {
        self.rows[row].partition_point(|&page| page == RELEASED)
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn set_capacity(&mut self, capacity: usize) {
        (self.capacity, self.untouched) = (capacity, self.untouched.min(capacity));
        self.returned.retain(|&page| (page as usize) < capacity);
    }

    pub fn free(&self) -> usize {
        self.returned.len() + self.capacity - self.untouched
    }

    /// Hands out pages until `row` has `len`. There must be enough [`free`](Self::free).
    pub fn grow(&mut self, row: usize, len: usize) {
        while self.rows[row].len() < len {
            let page = self.returned.pop().unwrap_or_else(|| {
                self.untouched += 1;
                self.untouched as u32 - 1
            });
            self.push(row, page);
        }
    }

    fn push(&mut self, row: usize, page: u32) {
        if page != RELEASED {
            self.holders.entry(page).or_default().push((row, self.rows[row].len()));
        }
        self.rows[row].push(page);
    }

    fn release(&mut self, row: usize, place: usize) {
        let page = std::mem::replace(&mut self.rows[row][place], RELEASED);
        let Some(holders) = self.holders.get_mut(&page) else { return };
        holders.retain(|&(holder, _)| holder != row);
        if holders.is_empty() {
            self.holders.remove(&page);
            if (page as usize) < self.untouched {
                self.returned.push(page);
            }
        }
    }
}
