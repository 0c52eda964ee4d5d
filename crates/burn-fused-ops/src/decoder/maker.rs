//! Makes the input of a model's step, and runs the model on it.

use super::{DecodeModel, DecodeStep, DecoderConfig, model::Addresses};
use crate::{
    ops::{attention::Pages, kv_cache::KvCache},
    support::{
        error::{Error, ErrorSource, require},
        fault::written,
        invariance,
    },
};
use burn::tensor::{Int, Tensor};

/// Under batch invariance, every step takes the plans of this many rows, and every prefill those of this
/// many tokens. With fewer rows, Hopper's GEMM plans are slow on 64; with 64, they are slow on one.
const PLANNED_ROWS: usize = 48;
const PLANNED_TOKENS: usize = 1024;
/// A row that has no token or no position, and a page that is not there.
pub const NONE: i32 = -1;

/// What a decoder's steps all have in common.
#[derive(Debug, Clone)]
pub struct StepMaker {
    pub has_autodiff: bool,
    /// The caches that have a sliding window.
    pub windowed: Vec<usize>,
    /// The caches of the decoder's own model. Any others are a draft model's.
    pub own_caches: usize,
    pub config: DecoderConfig,
}

/// Which of a decoder's models runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Target,
    Draft,
}

impl StepMaker {
    /// `addresses` are those of the full caches, and then any of the windowed ones.
    pub fn make(
        &self,
        [tokens, positions]: [Tensor<1, Int>; 2],
        addresses: impl IntoIterator<Item = Addresses>,
    ) -> DecodeStep {
        let mut addresses =
            addresses.into_iter().map(|(slots, Pages { table, lengths, starts })| {
                let starts = starts.map(|starts| self.lent(starts));
                (
                    self.lent(slots),
                    Pages { table: self.lent(table), lengths: self.lent(lengths), starts },
                )
            });
        let (slots, pages) = addresses.next().expect("the full caches' addresses");
        let windowed = addresses.next().map(|own| (own, self.windowed.clone()));
        let (tokens, positions) = (self.lent(tokens), self.lent(positions));
        DecodeStep {
            tokens,
            positions,
            slots,
            pages,
            batch_invariant: false,
            first_cache: 0,
            windowed,
        }
    }

    /// For a token in each row of `tables`. A row at the position [`NONE`] is idle.
    pub fn at(
        &self,
        tokens: Tensor<1, Int>,
        stored: Tensor<1, Int>,
        tables: &[Tensor<2, Int>],
    ) -> DecodeStep {
        let ([rows], page_size) = (stored.dims(), self.config.page_size as i32);
        let (is_idle, positions) = (stored.clone().lower_elem(0), stored.clone().clamp_min(0));
        let lengths = stored + 1;
        let columns = (positions.clone() / page_size).reshape([rows, 1]);
        let tokens = tokens.clamp_min(0);
        let addresses = tables.iter().map(|table| {
            let pages = table.clone().gather(1, columns.clone()).reshape([rows]);
            let slots: Tensor<1, Int> = pages * page_size + positions.clone() % page_size;
            (slots.mask_fill(is_idle.clone(), NONE), Pages::new(table.clone(), lengths.clone()))
        });
        self.make([tokens, positions.clone()], addresses)
    }

    /// The model's logits, once they are checked. `caches` are all of the decoder's.
    pub fn decode(
        &self,
        (model, role): (&dyn DecodeModel, Role),
        mut step: DecodeStep,
        caches: &mut [KvCache],
    ) -> Result<Tensor<2>, Error> {
        let (caches, planned) = self.enter(role, &mut step, caches, PLANNED_ROWS);
        let logits = invariance::scope(planned, || model.decode(&step, caches)).without_autodiff();
        let ([rows, width], vocab) = (logits.dims(), self.config.sampler.vocab);
        let name = if role == Role::Draft { "draft model" } else { "model" };
        if [rows] != step.tokens.dims() {
            return Err(Error::Model(ErrorSource::new(format!(
                "the {name} gave {rows} rows of logits"
            ))));
        }
        require(
            width == vocab,
            "vocab",
            format_args!("the width of the {name}'s logits, {width}"),
            vocab,
        )?;
        // A host sampler's own read could only panic.
        if self.config.sampler.on_host { written(logits) } else { Ok(logits) }
    }

    /// `caches` are all of the decoder's.
    pub fn prefill(
        &self,
        (model, role): (&dyn DecodeModel, Role),
        step: &mut DecodeStep,
        caches: &mut [KvCache],
    ) {
        let (caches, planned) = self.enter(role, step, caches, PLANNED_TOKENS);
        invariance::scope(planned, || model.prefill(step, caches));
    }

    /// Points `step` at the caches of `role`. Returns those, and any rows that its plans are fixed for.
    fn enter<'a>(
        &self,
        role: Role,
        step: &mut DecodeStep,
        caches: &'a mut [KvCache],
        planned: usize,
    ) -> (&'a mut [KvCache], Option<usize>) {
        let (own, drafters) = caches.split_at_mut(self.own_caches);
        // Drafts decide how many tokens a step emits, and never which.
        step.batch_invariant = self.config.batch_invariant && role == Role::Target;
        step.first_cache = if role == Role::Target { 0 } else { self.own_caches };
        (if role == Role::Target { own } else { drafters }, step.batch_invariant.then_some(planned))
    }

    fn lent<const D: usize>(&self, tensor: Tensor<D, Int>) -> Tensor<D, Int> {
        if self.has_autodiff { tensor.autodiff() } else { tensor }
    }
}
