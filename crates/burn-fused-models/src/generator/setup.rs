//! A generator's decoder, and the caches of its models.

use super::{Drafter, GeneratorOptions};
use crate::{
    error::{Error, ensure},
    model::{Model, PAGE_SIZE},
};
use burn::module::Module;
use burn_fused_ops::{
    DecodeModel, Decoder, DecoderConfig, SamplerConfig, Speculation, WarmUpProgress,
};

/// `pages` are those of the caches that keep every token.
pub fn decoder(
    model: &Model,
    pages: usize,
    options: &GeneratorOptions,
    progress: impl FnMut(WarmUpProgress<'_>),
) -> Result<Decoder<Model>, Error> {
    let &GeneratorOptions { rows, prefill_tokens, drafts, .. } = options;
    let draft_model = match &options.drafter {
        Some(Drafter::Model(drafter)) => Some(drafter.valid()),
        _ => None,
    };
    draft_model.iter().try_for_each(|drafter| require_match(model, drafter))?;
    let window = [model].into_iter().chain(&draft_model).map(longest_window).fold(0, usize::max);
    let held = window.div_ceil(PAGE_SIZE) + 1 + options.spare_tokens().div_ceil(PAGE_SIZE);
    let pages = [
        pages,
        pages.min(rows.saturating_mul(held).saturating_add(prefill_tokens.div_ceil(PAGE_SIZE))),
    ];

    let sampler = SamplerConfig::new(model.config.vocab, rows).with_on_host(options.on_host);
    let config = DecoderConfig::new(sampler, [model.config.context.div_ceil(PAGE_SIZE), PAGE_SIZE])
        .with_eager(options.eager)
        .with_prefill_tokens(prefill_tokens)
        .with_batch_invariant(options.batch_invariant);
    let speculation = match draft_model {
        Some(drafter) => {
            Some(Speculation::by_model(drafts, drafter.clone(), drafter.caches(pages)?))
        }
        None => options.drafter.as_ref().map(|_| Speculation::by_lookup(drafts)),
    };
    // A config may name an end token that its model cannot draw.
    let end_tokens = model.generation.end_tokens.iter().copied();
    let end_tokens = end_tokens.filter(|&token| (token as usize) < model.config.vocab).collect();
    let setup = match speculation {
        Some(speculation) => config.with_speculation(speculation.with_end_tokens(end_tokens)),
        None => config.into(),
    };
    let (caches, device) = (model.caches(pages)?, model.embedding.val().device());
    Ok(Decoder::with_warm_up(model.clone(), caches, setup, &options.warm_up, &device, progress)?)
}

impl GeneratorOptions {
    /// The tokens past its own that a job may have pages for.
    pub(super) fn spare_tokens(&self) -> usize {
        self.drafter.as_ref().map_or(0, |_| self.drafts)
    }
}

fn longest_window(model: &Model) -> usize {
    (0..model.blocks.len()).filter_map(|layer| model.sliding_window(layer)).fold(0, usize::max)
}

fn require_match(model: &Model, drafter: &Model) -> Result<(), Error> {
    let [own, found] = [model, drafter].map(|model| model.config.vocab);
    ensure!(
        own == found,
        Input,
        "the draft model has a vocabulary of {found}, and the model one of {own}"
    );
    let [own, found] = [model, drafter].map(|model| model.config.context);
    ensure!(
        own <= found,
        Input,
        "the draft model has a context of {found}, and the model one of {own}"
    );
    let [own, found] = [model, drafter].map(|model| model.embedding.val().device());
    ensure!(own == found, Input, "the draft model is on {found:?}, and the model on {own:?}");
    Ok(())
}
