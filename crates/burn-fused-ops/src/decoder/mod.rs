//! A whole decode step, captured once and replayed.

mod config;
mod rows;

pub use config::{DecodeModel, DecodeStep, DecoderConfig, Next, Sequence};

use crate::{
    Error, History, KvCache, Logprobs,
    check::Op,
    error::{require, within},
    graph::{Graph, Written},
    plan::client,
    state::State,
};
use burn::tensor::{Device, StreamId};
use rows::{DeviceRows, NONE};

const DECODER: Op = Op("Decoder");
/// The words of the page table, and those of the grammar masks: 1 GiB each.
const MAX_WORDS: usize = 1 << 28;

/// Owns a model, its caches and a sampler, and decodes a batch of sequences a token at a time.
///
/// Where the device has graphs, a step is one replay: tokens, positions, slots, histories and random
/// state advance on the device, and only token ids are read back. Elsewhere the same step runs op by
/// op. Between steps, sequences start and stop, and their pages and masks change, all in place.
///
/// Every step computes every row, idle or not. A decoder may move between threads.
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
/// decoder.start(0, &Sequence::new(0, 0, vec![0]))?;
/// assert_eq!(decoder.step()?, [Next::Token(1), Next::Idle]);
/// assert_eq!(decoder.step()?, [Next::Token(0), Next::Idle]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Decoder<M> {
    /// First, so that it is dropped before the buffers that it uses.
    graph: Option<Graph>,
    /// The caches that the graph was captured with.
    captured: Vec<u64>,
    model: M,
    caches: Vec<KvCache>,
    config: DecoderConfig,
    rows: DeviceRows,
    /// The host's copy of how far each row has come.
    cursors: Vec<Option<Cursor>>,
    /// Whether Fusion may hold work that must come before a replay.
    has_queued: bool,
    device: Device,
    /// Everything runs here, whichever thread calls, since a replay is ordered only with its own.
    stream: StreamId,
}

#[derive(Debug, Clone, Copy)]
struct Cursor {
    token: i32,
    position: usize,
    pages: usize,
}

impl<M: DecodeModel> Decoder<M> {
    /// Captures the step, with every row idle. That also compiles the model's kernels, and leaves
    /// `caches` as they are. While a step is captured, no other thread may wait on a CUDA device.
    ///
    /// # Errors
    /// If a capacity is out of range, a cache has another page size, or the step cannot be captured.
    pub fn new(
        model: M,
        caches: Vec<KvCache>,
        config: DecoderConfig,
        device: &Device,
    ) -> Result<Self, Error> {
        let DecoderConfig { sampler, max_pages, page_size, .. } = config;
        sampler.validate()?;
        within("max_pages", max_pages, 1..=MAX_WORDS / sampler.slots)?;
        within("page_size", page_size, 1..=(i32::MAX as usize - 1) / max_pages)?;
        within("slots", sampler.slots, 1..=MAX_WORDS / sampler.vocab.div_ceil(32))?;
        let mut decoder = Self {
            graph: None,
            captured: Vec::new(),
            model,
            caches,
            config,
            rows: DeviceRows::new(config, device)?,
            cursors: vec![None; sampler.slots],
            has_queued: false,
            device: device.clone().without_autodiff(),
            stream: StreamId::current(),
        };
        decoder.capture()?;
        Ok(decoder)
    }

    /// Whether a step is one replay, and not many launches.
    pub fn is_graph(&self) -> bool {
        self.graph.is_some()
    }

    /// Lends the model and its caches, to prefill a prompt. If a cache is replaced, the next step
    /// is captured again.
    pub fn parts(&mut self) -> (&M, &mut [KvCache]) {
        self.has_queued = true;
        (&self.model, &mut self.caches)
    }

    /// Starts `sequence` in `row`, in place of any other, with no grammar mask.
    ///
    /// # Errors
    /// If the row, the token, the position, a page or the request is out of range. The row then
    /// keeps its sequence.
    pub fn start(&mut self, row: usize, sequence: &Sequence) -> Result<(), Error> {
        let Sequence { token, position, ref pages, ref request } = *sequence;
        self.require_row(row)?;
        let vocab = self.config.sampler.vocab;
        require((token as usize) < vocab, "token", format_args!("one below {vocab}"), token)?;
        let table = self.table_row(pages)?;
        let room = pages.len() * self.config.page_size;
        require(
            position < room,
            "position",
            format_args!("one below its pages' {room}"),
            position,
        )?;
        self.writing().executes(|| {
            self.rows.sampler.set_request(row, request)?;
            self.rows.table.load(row * table.len(), table);
            self.cursors[row] = Some(Cursor { token: token as i32, position, pages: pages.len() });
            self.load_cursors(false);
            if self.config.grammars { self.set_grammar(row, None) } else { Ok(()) }
        })
    }

    /// Makes `row` idle.
    ///
    /// # Errors
    /// If there is no such row.
    pub fn stop(&mut self, row: usize) -> Result<(), Error> {
        self.require_row(row)?;
        self.cursors[row] = None;
        self.writing().executes(|| self.load_cursors(false));
        Ok(())
    }

    /// Replaces the pages of the sequence in `row`, as when it needs one more.
    ///
    /// # Errors
    /// If the row has no sequence, there are too many pages, or a cache lacks one.
    pub fn set_pages(&mut self, row: usize, pages: &[u32]) -> Result<(), Error> {
        self.require_row(row)?;
        require(self.cursors[row].is_some(), "row", "one with a sequence", row)?;
        let table = self.table_row(pages)?;
        self.writing().executes(|| self.rows.table.load(row * table.len(), table));
        self.cursors[row] = self.cursors[row].map(|cursor| Cursor { pages: pages.len(), ..cursor });
        Ok(())
    }

    /// Sets the mask that `row` draws under from now on, as in [`Batch::grammar`](crate::Batch::grammar).
    /// `None` allows every token.
    ///
    /// # Errors
    /// If there is no such row, the decoder has no `grammars`, or the mask has the wrong length.
    pub fn set_grammar(&mut self, row: usize, mask: Option<&[u32]>) -> Result<(), Error> {
        self.require_row(row)?;
        require(self.config.grammars, "grammars", "it on, to set a mask", false)?;
        let len = self.config.sampler.vocab.div_ceil(32);
        let words = mask.map_or(vec![!0; len], |mask| bytemuck::cast_slice(mask).to_vec());
        require(words.len() == len, "mask", format_args!("{len} words"), words.len())?;
        self.writing()
            .executes(|| self.rows.grammars.as_mut().map(|masks| masks.load(row * len, words)));
        Ok(())
    }

    /// [`Sampler::history`](crate::Sampler::history) of `row`.
    ///
    /// # Errors
    /// As that.
    pub fn history(&mut self, row: usize) -> Result<History, Error> {
        self.writing().executes(|| self.rows.sampler.history(row))
    }

    /// [`Sampler::set_history`](crate::Sampler::set_history) of `row`. After
    /// [`start`](Self::start), it resumes a sequence that was stopped.
    ///
    /// # Errors
    /// As that.
    pub fn set_history(&mut self, row: usize, history: &History) -> Result<(), Error> {
        self.writing().executes(|| self.rows.sampler.set_history(row, history))
    }

    /// Draws the next token of every sequence, and waits for them.
    ///
    /// # Errors
    /// If a sequence has filled its pages, and then no row has moved; or if the device failed.
    pub fn step(&mut self) -> Result<Vec<Next>, Error> {
        for (row, cursor) in self.cursors.iter().enumerate() {
            let Some(Cursor { position, pages, .. }) = *cursor else { continue };
            let wanted = format_args!("room for position {position} of row {row}");
            require(
                position < pages * self.config.page_size,
                "pages",
                wanted,
                format_args!("{pages} pages"),
            )?;
        }
        let tokens = self.stream.executes(|| {
            if !self.caches.iter().map(|cache| &cache.id).eq(&self.captured) {
                self.capture()?;
            }
            self.draw()
        })?;
        let follow = |(cursor, token): (&mut Option<Cursor>, i32)| match cursor.take() {
            None => Next::Idle,
            Some(_) if token == NONE => Next::Flagged,
            Some(last) => {
                *cursor = Some(Cursor { token, position: last.position + 1, ..last });
                Next::Token(token as u32)
            }
        };
        Ok(self.cursors.iter_mut().zip(tokens).map(follow).collect())
    }

    /// A copy of the last step's logprobs, if the sampler gives any.
    pub fn logprobs(&self) -> Option<Logprobs> {
        let Logprobs { token, top_tokens, top } = self.rows.logprobs.clone()?;
        self.stream.executes(|| {
            let copy = Logprobs { token: token + 0, top_tokens: top_tokens + 0, top: top + 0 };
            DECODER.accept(self.device.flush());
            Some(copy)
        })
    }

    /// The stream, for a call that queues work on it.
    fn writing(&mut self) -> StreamId {
        self.has_queued = true;
        self.stream
    }

    fn draw(&mut self) -> Result<Vec<i32>, Error> {
        let Some(graph) = &self.graph else {
            self.rows.advance(&self.model, &mut self.caches);
            return self.rows.tokens.view().try_into_vec_as().map_err(Error::device);
        };
        if std::mem::take(&mut self.has_queued) {
            self.caches
                .iter_mut()
                .flat_map(|cache| &mut cache.stores.states)
                .for_each(State::claim);
            self.device.flush().map_err(Error::device)?;
        }
        // SAFETY: `self` owns the rows, the model, which it never lends mutably, and the caches, which
        // are those captured. CubeCL keeps any other memory of a graph from reuse. Work that was
        // queued has just been launched, and the read waits before anything is lent again.
        unsafe { graph.replay() }?;
        graph.read()
    }

    /// Capturing really runs the step, so the rows are idle meanwhile, and are then put back.
    fn capture(&mut self) -> Result<(), Error> {
        self.graph = None;
        for cache in &self.caches {
            let (wanted, found) = (self.config.page_size, cache.config().page_size);
            require(found == wanted, "page_size", format_args!("{wanted} in every cache"), found)?;
        }
        let is_eager = self.config.eager || self.config.sampler.on_host;
        if let Some(client) = client(&self.device) {
            self.load_cursors(true);
            let mut step = || {
                self.rows.advance(&self.model, &mut self.caches);
                Written::ints(self.rows.tokens.view())
            };
            // Once before the stream is armed, where a panic of the model would leave it so.
            let graph = step().check(&client).and_then(|()| match is_eager {
                true => Ok(None),
                false => Graph::capture(&self.device, step),
            });
            self.writing().executes(|| self.load_cursors(false));
            self.graph = graph?;
        }
        self.captured = self.caches.iter().map(|cache| cache.id).collect();
        Ok(())
    }

    fn load_cursors(&mut self, as_idle: bool) {
        let words = |cursor: &Option<Cursor>| match cursor {
            Some(cursor) if !as_idle => (cursor.token, cursor.position as i32),
            _ => (NONE, NONE),
        };
        let (tokens, positions) = self.cursors.iter().map(words).unzip();
        self.rows.tokens.load(0, tokens);
        self.rows.positions.load(0, positions);
    }

    fn table_row(&self, pages: &[u32]) -> Result<Vec<i32>, Error> {
        let DecoderConfig { max_pages, page_size, .. } = self.config;
        require(
            pages.len() <= max_pages,
            "pages",
            format_args!("at most {max_pages}"),
            pages.len(),
        )?;
        let counts = self.caches.iter().map(|cache| cache.config().pages);
        let count = counts.fold(i32::MAX as usize / page_size, usize::min);
        for &page in pages {
            require((page as usize) < count, "pages", format_args!("ids below {count}"), page)?;
        }
        Ok((0..max_pages).map(|index| pages.get(index).map_or(NONE, |&page| page as i32)).collect())
    }

    fn require_row(&self, row: usize) -> Result<(), Error> {
        let rows = self.cursors.len();
        require(row < rows, "row", format_args!("one below the decoder's {rows}"), row)
    }
}
