//! The model over paged KV caches, for inference.

use super::Model;
use crate::error::{Error, ensure};
use burn::tensor::{DType, Int, Tensor, activation::log_softmax};
use burn_fused_ops::{
    AttentionOptions, DecodeModel, DecodeStep, KvCache, KvCacheConfig, Pages, nn::Projection,
};

/// The slots in a page of a model's caches.
pub const PAGE_SIZE: usize = 16;
/// The tokens whose logits [`Model::score`] makes at once.
const SCORED_TOKENS: usize = 256;

/// Where a layer's tokens are.
struct Places<'a> {
    positions: &'a Tensor<1, Int>,
    slots: &'a Tensor<1, Int>,
    pages: &'a Pages,
    batch_invariant: bool,
}

impl<'a> Places<'a> {
    fn of(step: &'a DecodeStep, layer: usize) -> Self {
        let (slots, pages) = step.of_cache(layer);
        Self { positions: &step.positions, slots, pages, batch_invariant: step.batch_invariant }
    }
}

impl Model {
    /// A cache for each layer: of `pages`, or of `window_pages` for one that slides.
    ///
    /// # Errors
    /// If memory is short.
    pub fn caches(&self, [pages, window_pages]: [usize; 2]) -> Result<Vec<KvCache>, Error> {
        let (config, dtype, device) = (&self.config, self.dtype(), self.embedding.val().device());
        let cache = |layer: usize| {
            let pages = [self.sliding_window(layer).map_or(pages, |_| window_pages), PAGE_SIZE];
            let own = match config.latent {
                Some(latent) => {
                    KvCacheConfig::latent(pages, [latent.rank, latent.rotary_size], dtype)
                }
                None => KvCacheConfig::new(pages, [config.kv_heads, config.head_size], dtype),
            };
            Ok(KvCache::new(own, &device)?)
        };
        (0..self.blocks.len()).map(cache).collect()
    }

    /// The logits that follow each of `tokens`, in runs of a few hundred rows.
    ///
    /// # Errors
    /// If a token is out of range, there are more than the context, or memory is short.
    pub fn score<'a>(
        &'a self,
        tokens: &'a [u32],
    ) -> Result<impl Iterator<Item = Tensor<2>> + 'a, Error> {
        self.require_sequence(tokens)?;
        let (pages, device) = (tokens.len().div_ceil(PAGE_SIZE), self.embedding.val().device());
        let mut caches = self.caches([pages; 2])?;
        let ints = move |values: Vec<usize>| {
            let values: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
            Tensor::<1, Int>::from_data(values.as_slice(), (&device, DType::I32))
        };
        Ok((0..).step_by(SCORED_TOKENS).zip(tokens.chunks(SCORED_TOKENS)).map(
            move |(first, run)| {
                let end = first + run.len();
                let table = Pages::new(ints((0..pages).collect()).unsqueeze(), ints(vec![end]));
                let table = table.with_starts(ints(vec![0, run.len()]));
                // The pages are in order, so a token's slot is its position.
                let (ids, positions) =
                    (run.iter().map(|&id| id as usize).collect(), ints((first..end).collect()));
                self.logits(self.run(ints(ids), self.blocks.len(), |layer, qkv| {
                    let places = Places {
                        positions: &positions,
                        slots: &positions,
                        pages: &table,
                        batch_invariant: false,
                    };
                    self.attend(layer, qkv, places, &mut caches[layer])
                }))
            },
        ))
    }

    /// Over every token but the first, each given all before it.
    ///
    /// # Errors
    /// As [`score`](Self::score); and if there are fewer than two tokens, or the device failed.
    pub fn perplexity(&self, tokens: &[u32]) -> Result<f64, Error> {
        ensure!(tokens.len() > 1, Input, "a perplexity needs at least two tokens");
        self.require_sequence(tokens)?;
        let (targets, mut total) = (&tokens[1..], 0.0);
        for (logits, targets) in
            self.score(&tokens[..targets.len()])?.zip(targets.chunks(SCORED_TOKENS))
        {
            let targets = Tensor::<1, Int>::from_data(targets, (&logits.device(), DType::I32));
            let picked =
                log_softmax(logits.cast(DType::F32), 1).gather(1, targets.unsqueeze_dim(1));
            let picked =
                picked.try_into_vec_as::<f64>().map_err(|error| Error::Read(error.to_string()))?;
            total += picked.iter().sum::<f64>();
        }
        Ok((-total / targets.len() as f64).exp())
    }

    pub(crate) fn require_sequence(&self, tokens: &[u32]) -> Result<(), Error> {
        let (len, context, vocab) = (tokens.len(), self.config.context, self.config.vocab);
        ensure!(len > 0, Input, "the prompt has no tokens");
        ensure!(
            len <= context,
            Input,
            "the prompt has {len} tokens, and the model was loaded with a context of {context}"
        );
        let largest = tokens.iter().fold(0, |largest, &token| token.max(largest)) as usize;
        ensure!(
            largest < vocab,
            Input,
            "the prompt has the token {largest}, and the model has {vocab}"
        );
        Ok(())
    }

    /// Rotates a layer's projection, and caches its keys and values.
    fn write(
        &self,
        layer: usize,
        qkv: Tensor<2>,
        [positions, slots]: [&Tensor<1, Int>; 2],
        cache: &mut KvCache,
    ) -> Tensor<2> {
        let heads = self.blocks[layer].heads(&self.config);
        self.rope_of(layer).forward_packed_cached(
            qkv,
            &heads,
            positions.clone(),
            cache,
            slots.clone(),
        )
    }

    /// With the output projection.
    fn attend(
        &self,
        layer: usize,
        qkv: Tensor<2>,
        Places { positions, slots, pages, batch_invariant }: Places<'_>,
        cache: &mut KvCache,
    ) -> Tensor<2> {
        let block = &self.blocks[layer];
        if let Some(latent) = &block.latent {
            let parts = latent.write(qkv, &self.rope, [positions, slots], cache);
            return block.output.forward(latent.attend(parts, pages, batch_invariant, cache));
        }
        let mut options = AttentionOptions::default().with_scale(self.config.scale);
        options.window = self.sliding_window(layer);
        let qkv = self.write(layer, qkv, [positions, slots], cache);
        match &block.output {
            Projection::Fp8(output) => output.forward(cache.attend_packed_fp8(qkv, pages, options)),
            output => output.forward(cache.attend_packed(qkv, pages, options)),
        }
    }
}

impl DecodeModel for Model {
    fn decode(&self, step: &DecodeStep, caches: &mut [KvCache]) -> Tensor<2> {
        self.logits(self.run(step.tokens.clone(), self.blocks.len(), |layer, qkv| {
            self.attend(layer, qkv, Places::of(step, layer), &mut caches[layer])
        }))
    }

    /// Nothing needs what follows the last layer's keys and values.
    fn prefill(&self, step: &DecodeStep, caches: &mut [KvCache]) {
        let Some((block, earlier)) = self.blocks.split_last() else { return };
        let last = earlier.len();
        let stream = self.run(step.tokens.clone(), last, |layer, qkv| {
            self.attend(layer, qkv, Places::of(step, layer), &mut caches[layer])
        });
        let (qkv, _) = stream.projected(&block.attention_norm, &block.qkv);
        let (places, cache) = ([&step.positions, step.of_cache(last).0], &mut caches[last]);
        match &block.latent {
            Some(latent) => drop(latent.write(qkv, &self.rope, places, cache)),
            None => drop(self.write(last, qkv, places, cache)),
        }
    }

    fn sliding_window(&self, cache: usize) -> Option<usize> {
        self.config.layers.get(cache)?.window().filter(|&window| window < self.config.context)
    }
}
