//! A whole decode step, captured once and replayed, and the prefill of its prompts.

mod capture;
mod config;
mod drafting;
mod maker;
mod model;
mod pages;
mod paging;
mod places;
mod prefill;
mod rows;
mod sequence;
mod sequences;
mod speculation;
mod step;
mod stream;

pub use config::{DecoderConfig, DecoderSetup};
pub use model::{DecodeModel, DecodeStep};
pub use sequence::{Flag, Next, Prompt, Sequence, Tokens};
pub use speculation::Speculation;

use crate::{
    ops::{
        kv_cache::KvCache,
        sampling::{History, Logprobs},
    },
    support::{
        check::Op,
        error::{Error, check_device, require},
        exclusion::between_captures,
        graph::Graph,
        rehearsal,
        state::State,
    },
    tune::WarmUpOptions,
    warmup::{WarmUpProgress, WarmUpReport},
};
use burn::tensor::Device;
use maker::StepMaker;
use rows::DeviceRows;
use sequences::Sequences;
use speculation::Drafter;
use std::collections::HashMap;
use stream::Stream;

const DECODER: Op = Op("Decoder");

/// Owns a model, its caches and a sampler, and decodes a batch of sequences a token at a time.
///
/// Where the device has graphs, a step is one replay: tokens, positions, slots, histories and random
/// state advance on the device, and only token ids are read back. Elsewhere the same step runs op by
/// op. Between steps, sequences start and stop, and their pages and masks change, all in place.
///
/// It has steps of a few sizes, and runs the smallest that holds the live rows. Before that, a step
/// prefills a chunk of any prompts. A decoder may move between threads, and other threads may go on
/// using the device while it captures.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::*;
///
/// /// Each token has a row of logits.
/// struct Bigrams(Tensor<2>);
///
/// impl DecodeModel for Bigrams {
///     fn decode(&self, step: &DecodeStep, _: &mut [KvCache]) -> Tensor<2> {
///         self.0.clone().select(0, step.tokens.clone())
///     }
/// }
///
/// let device = Device::flex();
/// let model = Bigrams(Tensor::from_floats([[0.0, 9.0], [9.0, 0.0]], &device));
/// let config = DecoderConfig::new(SamplerConfig::new(2, 2), [1, 16]);
/// let mut decoder = Decoder::new(model, Vec::new(), config, &device)?;
/// decoder.submit(0, &Prompt::new(vec![1, 1, 0]))?;
/// assert_eq!(decoder.step()?, [Next::Token(1), Next::Idle]);
/// assert_eq!(decoder.step()?, [Next::Token(0), Next::Idle]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Decoder<M> {
    /// By their rows. First, so that they are dropped before the buffers that they use.
    graphs: HashMap<usize, Graph>,
    /// The rows of the last step, if it decoded.
    last_size: Option<usize>,
    /// The caches that the step was last prepared for.
    prepared: Option<Vec<u64>>,
    model: M,
    /// Its own, and then any draft model's.
    caches: Vec<KvCache>,
    config: DecoderConfig,
    sequences: Sequences,
    rows: DeviceRows,
    /// The positions that the model's RoPE tables hold.
    rope_positions: usize,
    /// Whether the caches have been lent since they were last checked.
    were_lent: bool,
    /// Of the prefills since the caches were last lent.
    prefill_failure: Option<Error>,
    report: WarmUpReport,
    device: Device,
    /// Last, as it frees what the other fields held.
    stream: Stream,
}

impl<M: DecodeModel> Decoder<M> {
    /// Warms up the model's step at each size with every row idle, as [`warm_up_with`](crate::warm_up_with) does
    /// under the default options, and then captures it. A plan that an earlier warm-up chose is kept.
    /// `caches` are left as they are.
    ///
    /// On CUDA and ROCm, call it on the thread that loaded the model and made the caches.
    ///
    /// # Errors
    /// If a capacity is out of range; the model, the caches and `config` disagree in a size or a dtype;
    /// the device failed; or the step cannot be captured.
    pub fn new(
        model: M,
        caches: Vec<KvCache>,
        config: impl Into<DecoderSetup>,
        device: &Device,
    ) -> Result<Self, Error> {
        Self::with_warm_up(model, caches, config, &WarmUpOptions::default(), device, |_| {})
    }

    /// As [`new`](Self::new), with the options and the progress of its warm-up.
    ///
    /// # Errors
    /// As that does.
    pub fn with_warm_up(
        model: M,
        mut caches: Vec<KvCache>,
        config: impl Into<DecoderSetup>,
        options: &WarmUpOptions,
        device: &Device,
        progress: impl FnMut(WarmUpProgress<'_>),
    ) -> Result<Self, Error> {
        check_device(device)?;
        rehearsal::refuse_within("a decoder", device)?;
        let DecoderSetup { config, mut speculation } = config.into();
        let (config, own_caches, mut drafts) = (config.completed()?, caches.len(), 0);
        let mut windows: Vec<_> =
            (0..own_caches).map(|cache| model.sliding_window(cache)).collect();
        if let Some(speculation) = &mut speculation {
            speculation.validate(config.sampler.vocab)?;
            windows.extend(speculation.windows());
            caches.append(&mut speculation.caches);
            drafts = speculation.drafts;
        }
        require(!windows.contains(&Some(0)), "sliding_window", "at least 1", 0)?;
        let windowed = (0..caches.len()).filter(|&cache| windows[cache].is_some()).collect();
        let maker = StepMaker { has_autodiff: device.is_autodiff(), windowed, own_caches, config };
        let device = &device.clone().without_autodiff();

        let stream = Stream::new(device);
        let is_ready = config.eager || stream.can_capture(&caches);
        require(is_ready, "caches", "ones made on this thread, to capture a graph", "others")?;
        let mut decoder = Self {
            graphs: HashMap::new(),
            last_size: None,
            prepared: None,
            model,
            caches,
            config,
            sequences: Sequences::new(config, windows.into_iter().flatten().max(), drafts)?,
            rows: stream.id.executes(|| DeviceRows::new(maker, speculation, device))?,
            rope_positions: usize::MAX,
            were_lent: true,
            prefill_failure: None,
            report: WarmUpReport::default(),
            device: device.clone(),
            stream,
        };
        decoder.check_caches()?;
        decoder.require_fitting_caches()?;
        decoder.report = decoder.warm_up(options, progress)?;
        decoder.prepare()?;
        Ok(decoder)
    }

    /// The plans of its step, and any trouble with the tuning cache.
    pub fn warm_up_report(&self) -> &WarmUpReport {
        &self.report
    }

    /// Whether a step is one replay, and not many launches.
    pub fn is_graph(&self) -> bool {
        !self.graphs.is_empty()
    }

    /// Lends the model and its caches, to prefill a prompt yourself. The next [`start`](Self::start) or
    /// [`step`](Self::step) reports any failure of that.
    ///
    /// If a cache is replaced, the next step is captured again. On CUDA and ROCm that needs the thread
    /// that made the decoder, for the cache and for the step; until then steps run op by op.
    pub fn parts(&mut self) -> (&M, &mut [KvCache]) {
        (self.were_lent, self.prefill_failure) = (true, None);
        // Every step has been waited for.
        stores(&mut self.caches).for_each(|store| store.take_over(self.stream.id));
        (&self.model, &mut self.caches[..self.rows.maker.own_caches])
    }

    /// Starts `sequence` in `row`, in place of any other, with no grammar mask.
    ///
    /// # Errors
    /// If the row, the token, the position, a page or the request is out of range; a page comes twice,
    /// or is shared with a row while either may still write to it; or a repetition penalty has no prompt.
    ///
    /// Also if a prefill failed. All that was cached since the last `start` or `step` is then lost, and
    /// no sequence with cached tokens starts until [`parts`](Self::parts) is called again.
    ///
    /// In each case the row keeps its sequence.
    pub fn start(&mut self, row: usize, sequence: &Sequence) -> Result<(), Error> {
        self.check_caches()?;
        self.prefill_failure.clone().filter(|_| sequence.position > 0).map_or(Ok(()), Err)?;
        self.sequences.start(row, sequence)
    }

    /// Starts `prompt` in `row`, in place of any other sequence, with no grammar mask. Steps prefill it,
    /// the oldest prompt first, and the one that finishes draws its first token.
    ///
    /// Without pages of its own, it shares the full pages of any prefix that a row has cached. The
    /// sequences of one decoder either all bring their pages, or none does.
    ///
    /// # Errors
    /// As [`start`](Self::start) does, and if the prompt is empty, or longer than its pages, the caches or
    /// the model's RoPE table. The row then keeps its sequence.
    pub fn submit(&mut self, row: usize, prompt: &Prompt) -> Result<(), Error> {
        self.check_caches()?;
        self.prefill_failure.clone().filter(|_| prompt.cached > 0).map_or(Ok(()), Err)?;
        let (len, most) = (prompt.tokens.len(), self.rope_positions);
        require(
            len <= most,
            "prompt",
            format_args!("at most the RoPE table's {most} tokens"),
            len,
        )?;
        self.sequences.submit(row, prompt)
    }

    /// How many tokens the sequence in `row` has cached, which is the position of the next.
    pub fn position(&self, row: usize) -> Option<usize> {
        let row = self.sequences.rows.get(row)?;
        row.cursor.map(|_| row.cached)
    }

    /// The pages that it has left to hand out, in the caches that keep every token.
    pub fn free_pages(&self) -> usize {
        self.sequences.paging.tables[0].free()
    }

    /// The same in the caches with a [sliding window](DecodeModel::sliding_window), if there are any.
    pub fn free_window_pages(&self) -> Option<usize> {
        self.sequences.paging.tables.get(1).map(pages::PageTable::free)
    }

    /// Makes `row` idle, and releases its pages.
    ///
    /// # Errors
    /// If there is no such row.
    pub fn stop(&mut self, row: usize) -> Result<(), Error> {
        self.sequences.require_row(row).map(|()| self.sequences.stop(row))
    }

    /// Makes `row` idle, but keeps its pages until it is stopped or started again. A later prompt, in this
    /// row or another, shares what it has in common with them, as the next turn of a chat does.
    ///
    /// # Errors
    /// If there is no such row.
    pub fn park(&mut self, row: usize) -> Result<(), Error> {
        self.sequences.require_row(row).map(|()| self.sequences.park(row))
    }

    /// Replaces the pages of the sequence in `row`, as when it needs one more.
    ///
    /// # Errors
    /// If the row has no sequence, there are fewer pages than it has written to, or
    /// [`start`](Self::start) would refuse them.
    pub fn set_pages(&mut self, row: usize, pages: &[u32]) -> Result<(), Error> {
        self.count_pages();
        self.sequences.set_pages(row, pages)
    }

    /// Sets the mask that `row` draws under from now on, as in [`Batch::grammar`](crate::Batch::grammar).
    /// `None` allows every token. A row with a mask verifies no drafts.
    ///
    /// # Errors
    /// If there is no such row, the decoder has no `grammars`, or the mask has the wrong length.
    pub fn set_grammar(&mut self, row: usize, mask: Option<&[u32]>) -> Result<(), Error> {
        self.sequences.set_grammar(row, mask)
    }

    /// Sets the drafts that `row` verifies when it next draws.
    ///
    /// # Errors
    /// If the decoder's speculation is not [by the caller](Speculation::by_caller), the row has no sequence,
    /// or the drafts are too many or out of range. The row then keeps those that it had.
    pub fn set_drafts(&mut self, row: usize, drafts: &[u32]) -> Result<(), Error> {
        let drafter = self.rows.drafting.as_ref().map(|drafting| &drafting.drafter);
        let found = if drafter.is_some() { "another drafter" } else { "none" };
        require(
            matches!(drafter, Some(Drafter::Caller)),
            "speculation",
            "`by_caller`, to set drafts",
            found,
        )?;
        self.sequences.set_drafts(row, drafts)
    }

    /// [`Sampler::history`](crate::Sampler::history) of `row`.
    ///
    /// # Errors
    /// If there is no such row.
    pub fn history(&mut self, row: usize) -> Result<History, Error> {
        self.sequences.require_row(row)?;
        Ok(History::of(self.sequences.rows[row].progress.clone()))
    }

    /// [`Sampler::set_history`](crate::Sampler::set_history) of `row`. After
    /// [`start`](Self::start), it resumes a sequence that was stopped.
    ///
    /// # Errors
    /// If there is no such row, or the history is too long.
    pub fn set_history(&mut self, row: usize, history: &History) -> Result<(), Error> {
        self.sequences.set_history(row, history)
    }

    /// Why the last sequence of `row` was [flagged](Next::Flagged), if it was.
    pub fn flag(&self, row: usize) -> Option<Flag> {
        self.sequences.rows.get(row)?.flag
    }

    /// A copy of the last step's logprobs, if the sampler gives any and the step did more than prefill.
    /// They mean nothing in a row that drew no token. With [`Speculation`], each of the decoder's rows has
    /// `drafts + 1` of theirs, the first of which are its tokens'.
    pub fn logprobs(&self) -> Option<Logprobs> {
        let copy = || {
            let copy = self.rows.logprobs(self.last_size?, &self.device);
            DECODER.accept(self.device.flush());
            copy
        };
        self.stream.id.executes(|| between_captures(copy))
    }

    /// Tells the page tables what the caches have, as any of them may have been replaced.
    fn count_pages(&mut self) {
        // Slots must fit in i32.
        let mut capacities = [i32::MAX as usize / self.config.page_size; 2];
        for (index, cache) in self.caches.iter().enumerate() {
            let pages = &mut capacities[usize::from(self.rows.maker.windowed.contains(&index))];
            *pages = cache.config().pages.min(*pages);
        }
        self.sequences.paging.set_capacities(capacities);
    }
}

fn stores(caches: &mut [KvCache]) -> impl Iterator<Item = &mut State> {
    caches.iter_mut().flat_map(|cache| &mut cache.stores.states)
}
