//! The rows of a decoder on the device, where a step advances them. All but the sampler's state is in the
//! order of their [`Places`].

use super::{
    DECODER, DecodeModel, DecodeStep, DecoderConfig, Flag, Speculation, Tokens,
    drafting::{Drafting, StepRows},
    maker::{NONE, Role, StepMaker},
    places::Places,
    sequences::{Cursor, Sequences, Stale},
};
use crate::{
    ops::{
        kv_cache::KvCache,
        sampling::{Batch, Logprobs, Sampler, SamplerConfig, Verified},
    },
    support::{
        error::{Error, ErrorSource},
        fault::caught,
        from_host::ints,
        state::State,
    },
};
use burn::tensor::{Device, Tensor};
use fused_ops_kernels::sampling::Cause;
use std::collections::HashMap;

#[derive(Debug)]
pub struct DeviceRows {
    config: DecoderConfig,
    pub maker: StepMaker,
    pub places: Places,
    sampler: Sampler,
    /// After a step, a flagged row has [`NONE`] less its cause.
    tokens: State,
    positions: State,
    /// Each row's number, which is its sampler slot.
    numbers: State,
    /// What those three hold, if it is known.
    pub cursors: Option<Vec<Option<Cursor>>>,
    /// As [`Paging`](super::paging::Paging) has them.
    tables: Vec<State>,
    grammars: Option<State>,
    pub drafting: Option<Drafting>,
    /// Of the last step of each size. A replay writes them again.
    logprobs: HashMap<usize, Logprobs>,
}

impl DeviceRows {
    pub fn new(
        maker: StepMaker,
        speculation: Option<Speculation>,
        device: &Device,
    ) -> Result<Self, Error> {
        let config = maker.config;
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
            drafting: speculation
                .map(|speculation| Drafting::new(speculation, &config, device))
                .transpose()?,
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
            .chain(self.drafting.iter_mut().flat_map(Drafting::states))
    }

    /// The most tokens that a step emits for a row.
    pub fn width(&self) -> usize {
        1 + self.drafting.as_ref().map_or(0, |drafting| drafting.drafts)
    }

    /// Where a step leaves that many words for each place, which [`drawn`] reads.
    pub fn output(&mut self) -> &mut State {
        self.drafting.as_mut().map_or(&mut self.tokens, |drafting| &mut drafting.emitted)
    }

    /// After a step that failed, the device's copy of anything may be wrong.
    pub fn forget(&mut self) {
        self.cursors = None;
        self.drafting.iter_mut().for_each(|drafting| drafting.known_limits = None);
    }

    /// Runs `model` on a chunk of prompts, and then any draft model.
    pub fn prefill(&self, model: &dyn DecodeModel, mut step: DecodeStep, caches: &mut [KvCache]) {
        self.maker.prefill((model, Role::Target), &mut step, caches);
        if let Some(drafter) = self.drafting.as_ref().and_then(|drafting| drafting.drafter.model())
        {
            self.maker.prefill((drafter, Role::Draft), &mut step, caches);
        }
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
        if let Some(drafting) = &mut self.drafting {
            drafting.load(sequences, &rows[..size])?;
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

    /// A copy of those of the last step, which had `size`, in the order of the decoder's rows.
    pub fn logprobs(&self, size: usize, device: &Device) -> Option<Logprobs> {
        let Logprobs { token, top_tokens, top } = self.logprobs.get(&size)?.clone();
        let (width, rows) = (self.width(), self.config.sampler.slots * self.width());
        let own = |place: usize| (place.min(size - 1) * width..).take(width).map(|row| row as i32);
        let places =
            ints(self.places.of_rows().into_iter().flat_map(own).collect(), [rows], device);
        // Without a `top_n` there is nothing to select from.
        let shape @ [_, top_n] = [rows, top.dims()[1]];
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
        let rows = self.first(size);
        let (positions, is_idle) = (rows.positions.clone(), rows.positions.clone().lower_elem(0));
        let (tokens, moved, flagged, logprobs) = if let Some(drafting) = &mut self.drafting {
            let (batch, drafts) =
                drafting.run(model, &self.maker, rows, &mut self.sampler, caches)?;
            let Verified { tokens, counts, flagged, logprobs } = self.sampler.verify(batch, drafts);
            let words = tokens.clone() - flagged.clone().unsqueeze_dim(1);
            drafting.emitted.write(0, words.flatten(0, 1));
            let last = tokens.gather(1, (counts.clone() - 1).clamp_min(0).unsqueeze_dim(1));
            (last.squeeze_dim(1), positions + counts, flagged, logprobs)
        } else {
            let step = self.maker.at(rows.tokens, rows.positions, &rows.tables);
            let logits = self.maker.decode((model, Role::Target), step, caches)?;
            let sampled = self.sampler.sample(Batch {
                logits,
                slots: Some(rows.sampler_slots),
                grammar: rows.grammar,
            });
            (sampled.tokens, positions + 1, sampled.flagged, sampled.logprobs)
        };
        let stops = is_idle.bool_or(flagged.clone().greater_elem(0));
        let tokens = tokens.mask_fill(stops.clone(), NONE) - flagged;
        let positions = moved.mask_fill(stops, NONE);
        self.tokens.write(0, tokens);
        self.positions.write(0, positions);
        self.logprobs.extend(logprobs.map(|logprobs| (size, logprobs)));
        Ok(())
    }

    fn first(&mut self, size: usize) -> StepRows {
        let column = |state: &mut State| state.view().narrow(0, 0, size);
        let matrix = |state: &mut State, width: usize| {
            state.view().narrow(0, 0, size * width).reshape([size, width])
        };
        let (config, positions) = (&self.config, column(&mut self.positions));
        StepRows {
            tokens: column(&mut self.tokens),
            tables: self.tables.iter_mut().map(|table| matrix(table, config.max_pages)).collect(),
            grammar: self
                .grammars
                .as_mut()
                .map(|masks| matrix(masks, config.sampler.vocab.div_ceil(32))),
            sampler_slots: column(&mut self.numbers)
                .mask_fill(positions.clone().lower_elem(0), NONE),
            positions,
        }
    }
}

/// What a step left in [`DeviceRows::output`] for a row that was not idle.
pub fn drawn(words: &[i32]) -> Result<Tokens, Flag> {
    match NONE - words[0] {
        ..0 => Ok(Tokens::new(words.iter().map_while(|&word| u32::try_from(word).ok()))),
        cause if cause == Cause::NoTokenLeft as i32 => Err(Flag::NoTokenLeft),
        cause if cause == Cause::HistoryOverflowed as i32 => Err(Flag::HistoryOverflowed),
        _ => Err(Flag::Nan),
    }
}
