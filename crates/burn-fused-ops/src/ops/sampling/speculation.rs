//! The sampler's part in speculative decoding.

use super::{
    Batch, Drafts, Sampler, Verified,
    batch::SAMPLER,
    drafts::expect_drafts,
    host_speculation as host,
    sampler::{Slots, is_rehearsal},
};
use crate::support::arguments::to_i32;
use burn::tensor::{Int, Tensor};

impl Sampler {
    /// Emits the drafts that each row accepts and one token more, and advances its slot by those.
    ///
    /// The logits are `[rows, drafts + 1, vocab]`: those before each draft, and after the last. Any grammar
    /// has a row for each of them, and any slots one for each of `rows`. Every stage applies at a position
    /// as if the drafts before it had been emitted.
    ///
    /// Without [`Drafts::probabilities`], the tokens are those that [`sample`](Self::sample) would draw from
    /// the same logits. With them it uses rejection sampling, and they have the same distribution.
    ///
    /// # Panics
    /// As that does, and if there are over 15 drafts a row.
    ///
    /// ```
    /// # use burn::tensor::*;
    /// # use burn_fused_ops::*;
    /// # let device = Device::flex();
    /// let mut sampler = Sampler::new(SamplerConfig::new(3, 1).with_history(8), &device)?;
    /// sampler.set_request(0, &Request::greedy().with_presence_penalty(1.0))?;
    ///
    /// let logits = Tensor::<3>::from_floats([[[2.0, 1.5, 0.0]; 3]], &device);
    /// let verified = sampler.verify(logits, Drafts::new(Tensor::from_ints([[0, 0]], &device)));
    /// assert_eq!(verified.tokens.try_into_vec_as::<i32>()?, [0, 1, -1]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn verify(&mut self, batch: impl Into<Batch>, drafts: Drafts) -> Verified {
        let (batch, drafts) = (batch.into(), drafts.checked(self.config.vocab, &self.device));
        let ([rows, most], [found, _]) = (drafts.tokens.dims(), batch.logits.dims());
        let wanted = format_args!("{} rows of logits for each of {rows} rows of drafts", most + 1);
        SAMPLER.expect(found == rows * (most + 1), wanted, found);
        let autodiff = batch.logits.is_autodiff();
        let Self { config, device, settings, slots } = self;
        let batch = batch.checked(rows, config, device);
        let verified = match slots {
            Slots::Host(progress) if is_rehearsal(device) => {
                host::verify(config, settings, &mut progress.clone(), batch, drafts)
            }
            Slots::Host(progress) => host::verify(config, settings, progress, batch, drafts),
            #[cfg(feature = "kernels")]
            Slots::Device(_) if rows == 0 => host::verify(config, &[], &mut [], batch, drafts),
            #[cfg(feature = "kernels")]
            Slots::Device(slots) => slots.verify(batch, drafts, settings),
        };
        if autodiff { verified.with_autodiff() } else { verified }
    }

    /// Up to `most` drafts for each of `slots`, from its own history: what followed the longest earlier
    /// match of its last 1 to 8 tokens, or the newest of several. A slot of -1 or out of range has none.
    ///
    /// # Panics
    /// If `most` is not 1 to 15, or `slots` are on another device.
    ///
    /// ```
    /// # use burn::tensor::*;
    /// # use burn_fused_ops::*;
    /// # let device = Device::flex();
    /// let mut sampler = Sampler::new(SamplerConfig::new(10, 1).with_history(8), &device)?;
    /// sampler.set_request(0, &Request::default().with_prompt(vec![4, 5, 6, 7, 4]))?;
    /// let drafts = sampler.look_up(Tensor::from_ints([0], &device), 2);
    /// assert_eq!(drafts.tokens.try_into_vec_as::<i32>()?, [5, 6]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn look_up(&mut self, slots: Tensor<1, Int>, most: usize) -> Drafts {
        expect_drafts(most);
        SAMPLER.same_device("the slots", slots.device(), &self.device);
        let (autodiff, rows) = (slots.is_autodiff(), to_i32(slots.without_autodiff()));
        let (tokens, counts) = match &mut self.slots {
            Slots::Host(progress) => host::look_up(&self.config, progress, rows, most),
            #[cfg(feature = "kernels")]
            Slots::Device(_) if rows.dims() == [0] => host::look_up(&self.config, &[], rows, most),
            #[cfg(feature = "kernels")]
            Slots::Device(slots) => slots.look_up(rows, most, &self.settings),
        };
        if autodiff {
            return Drafts::new(tokens.autodiff()).with_counts(counts.autodiff());
        }
        Drafts::new(tokens).with_counts(counts)
    }
}
