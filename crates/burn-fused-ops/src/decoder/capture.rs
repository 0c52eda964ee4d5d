//! What comes before a decoder's first step: tuning, and a graph for each size.

use super::{DecodeModel, Decoder, prefill::blank_step, stores};
use crate::{
    ops::rope::shortest_table,
    support::{
        error::{Error, ErrorSource, require},
        exclusion::between_captures,
        graph::Graph,
        state::State,
    },
    tune::WarmUpOptions,
    warmup::{Sweep, WarmUp, WarmUpProgress, WarmUpReport},
};
use std::collections::HashMap;

impl<M: DecodeModel> Decoder<M> {
    /// Tunes and compiles the prefill of up to `tokens` at once, or of
    /// [`prefill_tokens`](super::DecoderConfig::prefill_tokens) if that is fewer. It changes no sequence.
    /// Without it, prompts take guessed plans, and wait for each new kernel.
    ///
    /// # Errors
    /// If the model or the device failed.
    pub fn warm_up_prompts(
        &mut self,
        tokens: usize,
        options: &WarmUpOptions,
        progress: impl FnMut(WarmUpProgress<'_>),
    ) -> Result<WarmUpReport, Error> {
        self.check_caches()?;
        let Self { model, caches, sequences, rows, config, device, stream, .. } = self;
        let mut warm_up = WarmUp::new(options, device);
        warm_up.keeps_installed = true;
        let step = |tokens: usize| {
            rows.prefill(model, blank_step(tokens, sequences, &rows.maker, device), caches);
            State::check_all(stores(caches))
        };
        let sweep = Sweep::up_to(tokens.clamp(1, config.prefill_tokens), Box::new(step));
        stream.id.executes(|| warm_up.run(vec![sweep], progress))
    }

    /// Every row is idle, so the steps change none.
    pub(super) fn warm_up(
        &mut self,
        options: &WarmUpOptions,
        progress: impl FnMut(WarmUpProgress<'_>),
    ) -> Result<WarmUpReport, Error> {
        let Self { model, caches, rows, config, device, stream, .. } = self;
        let mut warm_up = WarmUp::new(options, device);
        (warm_up.keeps_installed, warm_up.launches) = (true, false);
        let step = |size: usize| rows.advance(model, caches, size);
        let sweep = Sweep::at(config.step_sizes(), Box::new(step));
        stream.id.executes(|| warm_up.run(vec![sweep], progress))
    }

    pub(super) fn require_fitting_caches(&self) -> Result<(), Error> {
        for cache in &self.caches {
            let (wanted, found) = (self.config.page_size, cache.config().page_size);
            require(found == wanted, "page_size", format_args!("{wanted} in every cache"), found)?;
        }
        self.sequences.paging.require_cached(self.config.sampler.slots)
    }

    /// Tries each step and captures it, unless that was done for these caches.
    pub(super) fn prepare(&mut self) -> Result<(), Error> {
        let ids = self.caches.iter().map(|cache| cache.id);
        if self.prepared.as_ref().is_some_and(|prepared| ids.clone().eq(prepared.iter().copied())) {
            return Ok(());
        }
        let ids = ids.collect();
        (self.graphs, self.prepared) = (HashMap::new(), None);
        self.require_fitting_caches()?;
        if self.config.eager || self.stream.can_capture(&self.caches) {
            let mut graphs = HashMap::new();
            // The smaller ones can then use the memory that the largest has freed.
            for size in self.config.step_sizes().into_iter().rev() {
                let graph = self.attempt(|decoder| decoder.capture(size))?;
                graphs.extend(graph.map(|graph| (size, graph)));
            }
            (self.graphs, self.prepared) = (graphs, Some(ids));
        }
        Ok(())
    }

    /// Capturing really runs the step, so the rows are idle meanwhile.
    fn capture(&mut self, size: usize) -> Result<Option<Graph>, Error> {
        let Self { model, caches, rows, .. } = self;
        self.rope_positions = between_captures(|| {
            rows.load_cursors(vec![None; self.config.sampler.slots])?;
            let (tried, rope_positions) = shortest_table(|| rows.advance(model, caches, size));
            tried
                .and(State::check_all(rows.states().chain(stores(caches))))
                .map(|()| rope_positions)
        })?;
        if self.config.eager {
            return Ok(None);
        }
        Graph::announce(&self.device)?;
        let step = move || rows.advance(model, caches, size).map(|()| rows.output().view().into());
        Graph::capture(&self.device, step).map_err(|error| match error {
            Error::Capture(cause) | Error::Launch(cause) if !self.stream.is_own() => {
                let advice =
                    "on this device the model must be loaded on the thread that makes its decoder";
                Error::Capture(ErrorSource::new(format!("{cause}; {advice}")))
            }
            other => other,
        })
    }
}
