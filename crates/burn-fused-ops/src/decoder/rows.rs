//! The rows of a decoder on the device, where a step advances them. All but the sampler's state is in the
//! order of their [`Places`].

use super::{
    DECODER, DecodeModel, DecoderConfig, Flag,
    model::StepMaker,
    places::Places,
    sequences::{Cursor, Sequences, Stale},
};
use crate::{
    ops::{
        attention::Pages,
        kv_cache::KvCache,
        sampling::{Batch, Logprobs, Sampler, SamplerConfig},
    },
    support::{
        error::{Error, ErrorSource, require},
        fault::{caught, written},
        from_host::ints,
        state::State,
    },
};
use burn::tensor::{Device, Int, Tensor};
use fused_ops_kernels::sampling::Cause;
use std::collections::HashMap;

/// The token and the position of a row with no sequence, and a page that is not there.
const NONE: i32 = -1;

#[derive(Debug)]
pub struct DeviceRows {
    config: DecoderConfig,
    pub maker: StepMaker,
    pub places: Places,
    sampler: Sampler,
    /// After a step, a flagged row has [`NONE`] less its cause.
    pub tokens: State,
    positions: State,
    /// Each row's number, which is its sampler slot.
    numbers: State,
    /// What those three hold, if it is known.
    pub cursors: Option<Vec<Option<Cursor>>>,
    /// As [`Paging`](super::paging::Paging) has them.
    tables: Vec<State>,
    grammars: Option<State>,
    /// Of the last step of each size. A replay writes them again.
    logprobs: HashMap<usize, Logprobs>,
}

impl DeviceRows {
    pub fn new(config: DecoderConfig, maker: StepMaker, device: &Device) -> Result<Self, Error> {
        let sampler = Sampler::new(SamplerConfig { gives_causes: true, ..config.sampler }, device)?;
        let (rows, tables) = (config.sampler.slots, 1 + usize::from(!maker.windowed.is_empty()));
        let all_ones = |width: usize| State::new(DECODER, vec![NONE; rows * width], device);
        let mask_words = config.sampler.vocab.div_ceil(32);
        Ok(Self {
            config,
            maker,
            places: Places::new(rows),
            sampler,
            tokens: all_ones(1)?,
            positions: all_ones(1)?,
            numbers: State::new(DECODER, (0..rows as i32).collect(), device)?,
            cursors: Some(vec![None; rows]),
            tables: (0..tables).map(|_| all_ones(config.max_pages)).collect::<Result<_, _>>()?,
            grammars: config.grammars.then(|| all_ones(mask_words)).transpose()?,
            logprobs: HashMap::new(),
        })
    }

    pub fn states(&mut self) -> impl Iterator<Item = &mut State> {
        let always = [&mut self.tokens, &mut self.positions, &mut self.numbers];
        always
            .into_iter()
            .chain(&mut self.tables)
            .chain(&mut self.grammars)
            .chain(self.sampler.state())
    }

    /// Readies a step of `size` for the rows that have `cursors`, and uploads what has changed on the
    /// host. All of it has been launched when this returns.
    pub fn load(
        &mut self,
        sequences: &mut Sequences,
        cursors: &[Option<Cursor>],
        size: usize,
    ) -> Result<(), Error> {
        let DecoderConfig { max_pages, sampler, .. } = self.config;
        for moved in self.places.gather(size, |row| cursors[row].is_some()) {
            let stale = &mut sequences.rows[moved].stale;
            (stale.pages, stale.grammar, self.cursors) = (true, true, None);
        }
        let rows = self.places.rows();
        for (place, &index) in rows.iter().enumerate().filter(|&(_, &row)| cursors[row].is_some()) {
            let row = &mut sequences.rows[index];
            if row.stale.slot {
                self.sampler.load(index, row.settings.clone(), row.progress.clone())?;
            }
            if row.stale.pages {
                // What lies past them is past the row's length too.
                for (table, host) in self.tables.iter_mut().zip(&sequences.paging.tables) {
                    table.load(place * max_pages, bytemuck::cast_slice(host.of(index)).to_vec())?;
                }
            }
            if let Some(masks) = self.grammars.as_mut().filter(|_| row.stale.grammar) {
                let len = sampler.vocab.div_ceil(32);
                let mask = row.grammar.clone().unwrap_or_else(|| vec![!0; len]);
                masks.load(place * len, bytemuck::cast_vec(mask))?;
            }
            row.stale = Stale::default();
        }
        self.load_cursors(rows.iter().map(|&row| cursors[row]).collect())
    }

    /// For each place.
    pub fn load_cursors(&mut self, cursors: Vec<Option<Cursor>>) -> Result<(), Error> {
        let known = self.cursors.take();
        if known.is_none() {
            self.numbers.load(0, self.places.rows().iter().map(|&row| row as i32).collect())?;
        }
        if known.is_none_or(|known| known != cursors) {
            let words = |cursor: &Option<Cursor>| {
                cursor.map_or((NONE, NONE), |cursor| (cursor.token as i32, cursor.position as i32))
            };
            let (tokens, positions) = cursors.iter().map(words).unzip();
            self.tokens.load(0, tokens)?;
            self.positions.load(0, positions)?;
        }
        self.cursors = Some(cursors);
        Ok(())
    }

    /// One step, of the first `size` places. It changes nothing of an idle row.
    pub fn advance(
        &mut self,
        model: &impl DecodeModel,
        caches: &mut [KvCache],
        size: usize,
    ) -> Result<(), Error> {
        let slots = self.config.sampler.slots;
        caught(Error::Model, || self.launch(model, caches, size)).flatten().map_err(|error| match error {
            Error::Model(cause) if size < slots => Error::Model(ErrorSource::new(format!(
                "{cause}, in a step of {size} of the {slots} rows; a model that takes only all of them needs \
                 `with_fewest_rows({slots})`"
            ))),
            other => other,
        })
    }

    /// A copy of those of the last step, which had `size`, with a row for each of the decoder's.
    pub fn logprobs(&self, size: usize, device: &Device) -> Option<Logprobs> {
        let Logprobs { token, top_tokens, top } = self.logprobs.get(&size)?.clone();
        let places = self.places.of_rows().into_iter().map(|place| place.min(size - 1) as i32);
        let places = ints(places.collect(), [self.config.sampler.slots], device);
        // Without a `top_n` there is nothing to select from.
        let shape @ [_, top_n] = [self.config.sampler.slots, top.dims()[1]];
        let (top_tokens, top) = if top_n == 0 {
            (
                Tensor::empty(shape, (device, top_tokens.dtype())),
                Tensor::empty(shape, (device, top.dtype())),
            )
        } else {
            (top_tokens.select(0, places.clone()), top.select(0, places.clone()))
        };
        Some(Logprobs { token: token.select(0, places), top_tokens, top })
    }

    fn launch(
        &mut self,
        model: &impl DecodeModel,
        caches: &mut [KvCache],
        size: usize,
    ) -> Result<(), Error> {
        let DecoderConfig { max_pages, page_size, sampler, .. } = self.config;
        let first = |state: &mut State, width: usize| state.view().narrow(0, 0, size * width);
        let (stored, page_size) = (first(&mut self.positions, 1), page_size as i32);
        let (is_idle, positions) = (stored.clone().lower_elem(0), stored.clone().clamp_min(0));
        let lengths = stored + 1;
        let columns = (positions.clone() / page_size).reshape([size, 1]);
        let tokens = first(&mut self.tokens, 1).clamp_min(0);
        let addresses = self.tables.iter_mut().map(|table| {
            let table = first(table, max_pages).reshape([size, max_pages]);
            let pages = table.clone().gather(1, columns.clone()).reshape([size]);
            let slots: Tensor<1, Int> = pages * page_size + positions.clone() % page_size;
            (slots.mask_fill(is_idle.clone(), NONE), Pages::new(table, lengths.clone()))
        });
        let step = self.maker.make([tokens, positions.clone()], addresses);
        let sampler_slots = first(&mut self.numbers, 1).mask_fill(is_idle.clone(), NONE);
        drop((columns, positions));

        let mut logits = model.decode(&step, caches).without_autodiff();
        drop(step);
        let [rows, width] = logits.dims();
        if rows != size {
            return Err(Error::Model(ErrorSource::new(format!("it gave {rows} rows of logits"))));
        }
        let wanted = format_args!("the width of the model's logits, {width}");
        require(width == sampler.vocab, "vocab", wanted, sampler.vocab)?;
        if sampler.on_host {
            // The sampler's own read could only panic.
            logits = written(logits)?;
        }
        let mask_words = sampler.vocab.div_ceil(32);
        let grammar = self
            .grammars
            .as_mut()
            .map(|masks| first(masks, mask_words).reshape([size, mask_words]));
        let sampled = self.sampler.sample(Batch { logits, slots: Some(sampler_slots), grammar });
        let stops = is_idle.bool_or(sampled.flagged.clone().greater_elem(0));
        let tokens = sampled.tokens.mask_fill(stops.clone(), NONE) - sampled.flagged;
        let positions = lengths.mask_fill(stops, NONE);
        self.tokens.write(0, tokens);
        self.positions.write(0, positions);
        self.logprobs.extend(sampled.logprobs.map(|logprobs| (size, logprobs)));
        Ok(())
    }
}

/// What a step left in [`DeviceRows::tokens`] for a row that was not idle.
pub fn drawn(word: i32) -> Result<u32, Flag> {
    u32::try_from(word).map_err(|_| match NONE - word {
        cause if cause == Cause::NoTokenLeft as i32 => Flag::NoTokenLeft,
        cause if cause == Cause::HistoryOverflowed as i32 => Flag::HistoryOverflowed,
        _ => Flag::Nan,
    })
}
