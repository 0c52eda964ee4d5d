//! Where a batch's sequences are, in the cache and among the queries.

use super::ATTEND;
use crate::{
    ops::kv_cache::KvCacheConfig,
    support::{
        error::{Error, require, within},
        from_host::ints,
    },
};
use burn::tensor::{DType, Device, Int, Tensor};

/// Where each sequence's tokens are in a [`KvCache`](crate::KvCache). Token `t` is at offset
/// `t % page_size` of the page `table[sequence][t / page_size]`.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// // With 16 slots a page, one sequence fills page 7 and starts page 2, and another is in page 4.
/// let pages = Pages::new(Tensor::from_ints([[7, 2], [4, -1]], &device), upload(&[17, 3], &device));
/// // The first has five queries, for its last five tokens, and the second has three.
/// assert!(pages.with_starts(upload(&[0, 5, 8], &device)).starts.is_some());
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Pages {
    /// `[sequences, most pages]`. The tokens of a page that is negative or out of range are skipped.
    pub table: Tensor<2, Int>,
    /// Each sequence's tokens, the newest included. A length is clamped to what the table can hold.
    pub lengths: Tensor<1, Int>,
    /// For a ragged batch: each sequence's first token among the queries, and then the end of the last.
    /// A sequence's queries are its last tokens, and each sees those up to itself. A query of no
    /// sequence gives zeros.
    pub starts: Option<Tensor<1, Int>>,
}

impl Pages {
    /// With one query for each sequence.
    pub fn new(table: Tensor<2, Int>, lengths: Tensor<1, Int>) -> Self {
        Self { table, lengths, starts: None }
    }

    /// Sets [`starts`](Self::starts).
    #[must_use]
    pub fn with_starts(self, starts: Tensor<1, Int>) -> Self {
        Self { starts: Some(starts), ..self }
    }

    /// A ragged batch from the host, where it can be checked. Each sequence has a list of pages in
    /// `tables`, and a length.
    ///
    /// # Errors
    /// If the three differ in their sequences; `starts` do not rise from 0; a sequence has more queries
    /// than tokens, or more tokens than its pages hold; or `cache` lacks a page.
    ///
    /// ```
    /// # use burn::tensor::*;
    /// # use burn_fused_ops::*;
    /// let cache = KvCacheConfig::new([8, 16], [1, 64], DType::F32);
    /// let refused = Pages::ragged(&[vec![7], vec![4]], &[17, 3], &[0, 5, 8], &cache, &Device::flex());
    /// assert!(refused.unwrap_err().to_string().contains("at most the 16 that the pages of sequence 0 hold"));
    /// ```
    pub fn ragged(
        tables: &[impl AsRef<[u32]>],
        lengths: &[usize],
        starts: &[usize],
        cache: &KvCacheConfig,
        device: &Device,
    ) -> Result<Self, Error> {
        let sequences = tables.len();
        require(
            lengths.len() == sequences,
            "lengths",
            format_args!("one for each of {sequences} sequences"),
            lengths.len(),
        )?;
        let wanted = format_args!("one more than the {sequences} sequences");
        require(starts.len() == sequences + 1, "starts", wanted, starts.len())?;
        require(starts[0] == 0, "starts", "0 first", starts[0])?;
        for (sequence, (pages, &length)) in
            tables.iter().map(AsRef::as_ref).zip(lengths).enumerate()
        {
            let (start, end) = (starts[sequence], starts[sequence + 1]);
            require(
                start <= end,
                "starts",
                "none below the one before",
                format_args!("{end} after {start}"),
            )?;
            let room = pages.len().saturating_mul(cache.page_size).min(i32::MAX as usize);
            let wanted =
                format_args!("at most the {room} that the pages of sequence {sequence} hold");
            require(length <= room, "lengths", wanted, length)?;
            let wanted =
                format_args!("at least the {} queries of sequence {sequence}", end - start);
            require(end - start <= length, "lengths", wanted, length)?;
            for &page in pages {
                require(
                    (page as usize) < cache.pages,
                    "pages",
                    format_args!("ids below {}", cache.pages),
                    page,
                )?;
            }
        }
        within("starts", starts[sequences], 0..=i32::MAX as usize)?;

        let width = tables.iter().map(|pages| pages.as_ref().len()).max().unwrap_or(0);
        let padded = |pages: &[u32]| {
            (0..width)
                .map(|place| pages.get(place).map_or(-1, |&page| page as i32))
                .collect::<Vec<_>>()
        };
        let table = tables.iter().flat_map(|pages| padded(pages.as_ref())).collect();
        let words = |values: &[usize]| {
            ints(values.iter().map(|&value| value as i32).collect(), [values.len()], device)
        };
        Ok(Self::new(ints(table, [sequences, width], device), words(lengths))
            .with_starts(words(starts)))
    }

    #[track_caller]
    pub(super) fn check(&self, tokens: usize, device: &Device) {
        let mut sequences = tokens;
        if let Some(starts) = &self.starts {
            [sequences] = self.lengths.dims();
            let wanted = format_args!("one more start than the {sequences} sequences");
            ATTEND.expect(starts.dims() == [sequences + 1], wanted, starts.dims());
            ATTEND.same_device("starts", starts.device(), device);
        }
        ATTEND.per_token("length", &self.lengths, sequences, device);
        let wanted = format_args!("a row of pages for each of {sequences} sequences");
        ATTEND.expect(self.table.dims()[0] == sequences, wanted, self.table.dims());
        ATTEND.same_device("the page table", self.table.device(), device);
        ATTEND.buffer(self.table.shape().num_elements(), DType::I32, device);
    }

    /// The same, but an empty table becomes one that gives each of `tokens` queries no keys.
    pub(super) fn with_entries(&self, tokens: usize, device: &Device) -> Self {
        if !self.table.dims().contains(&0) {
            return self.clone();
        }
        let (place, sequences) =
            ((device, DType::I32), if self.starts.is_some() { 1 } else { tokens });
        Self {
            table: Tensor::zeros([sequences, 1], place),
            lengths: Tensor::zeros([sequences], place),
            starts: self.starts.as_ref().map(|_| Tensor::zeros([2], place)),
        }
    }
}
