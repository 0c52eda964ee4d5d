//! The sampler, which runs on the device or on the host under one contract.

use super::{Batch, Distribution, History, Request, Sampled, SamplerConfig, host};
use crate::{
    support::{
        device::client,
        error::{Error, check_device},
        rehearsal,
        state::State,
    },
    tune::Plan,
};
use burn::tensor::Device;
use fused_ops_kernels::sampling::{Progress, Settings};
use std::sync::Arc;

/// Goes from logits to token ids, with a [`Request`] in each of its slots.
///
/// Settings, histories and step counters live on the device, so a step reads nothing back and can
/// be captured in a graph. On one device and compiler, a row's token depends only on its logits,
/// request and history: not on the batch, its place in it, or the plan.
///
/// A sampler may move between threads; its first call on a new one waits for its earlier work.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::{Request, Sampler, SamplerConfig};
///
/// let device = Device::flex();
/// let mut sampler = Sampler::new(SamplerConfig::new(3, 1).with_history(16), &device)?;
/// sampler.set_request(0, &Request::greedy().with_presence_penalty(5.0))?;
///
/// let logits = Tensor::<2>::from_floats([[1.0, 3.0, 2.0]], &device);
/// for _ in 0..3 {
///     sampler.sample(logits.clone());
/// }
/// assert_eq!(sampler.history(0)?.output, [1, 2, 0]);
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[derive(Debug)]
pub struct Sampler {
    pub(super) config: SamplerConfig,
    pub(super) device: Device,
    /// Shared with the ops that Fusion has yet to run.
    pub(super) settings: Arc<Vec<Settings>>,
    pub(super) slots: Slots,
}

#[derive(Debug)]
pub(super) enum Slots {
    Host(Vec<Progress>),
    #[cfg(feature = "kernels")]
    Device(Box<super::slots::DeviceSlots>),
}

impl Sampler {
    /// A sampler with the default request in every slot.
    ///
    /// # Errors
    /// If a capacity is out of range, the device cannot run the plan, or memory is short.
    pub fn new(config: SamplerConfig, device: &Device) -> Result<Self, Error> {
        Self::serving(config, &Request::default(), device)
    }

    /// With the settings of `request` in every slot.
    pub(crate) fn serving(
        config: SamplerConfig,
        request: &Request,
        device: &Device,
    ) -> Result<Self, Error> {
        config.validate()?;
        check_device(device)?;
        let device = device.clone().without_autodiff();
        let settings: Vec<Settings> =
            (0..config.slots).map(|_| request.settings(&config)).collect::<Result<_, _>>()?;
        let slots = match client(&device) {
            #[cfg(feature = "kernels")]
            Some(_) if !config.on_host => {
                Slots::Device(Box::new(super::slots::DeviceSlots::new(config, &settings, &device)?))
            }
            _ => Slots::Host(vec![Progress::default(); config.slots]),
        };
        Ok(Self { config, device, settings: Arc::new(settings), slots })
    }

    /// Starts `request` in `slot`, at step 0. The other slots are untouched.
    ///
    /// # Errors
    /// If a setting is out of range, or needs a stage or capacity that the sampler lacks; or if the
    /// device failed, now or in an earlier step. The slot then keeps its request.
    pub fn set_request(&mut self, slot: usize, request: &Request) -> Result<(), Error> {
        self.config.require_slot(slot)?;
        let (settings, progress) = request.start(&self.config)?;
        self.load(slot, settings, progress)
    }

    /// Moves the request in `slot` to `history`. From there it draws what it would have drawn had
    /// it got there by itself.
    ///
    /// # Errors
    /// If there is no such slot, the history is longer than the sampler's, or the device failed.
    pub fn set_history(&mut self, slot: usize, history: &History) -> Result<(), Error> {
        self.config.require_slot(slot)?;
        let progress = history.clone().progress("history", &self.config)?;
        self.load(slot, self.settings[slot].clone(), progress)
    }

    /// Reads how far `slot` has come. This waits for the device.
    ///
    /// # Errors
    /// If there is no such slot, or the device failed.
    pub fn history(&mut self, slot: usize) -> Result<History, Error> {
        self.config.require_slot(slot)?;
        let progress = match &mut self.slots {
            Slots::Host(progress) => progress[slot].clone(),
            #[cfg(feature = "kernels")]
            Slots::Device(slots) => slots.progress(slot)?,
        };
        Ok(History::of(progress))
    }

    /// Draws a token for each row, adds it to its slot's history, and advances that slot's step.
    ///
    /// # Panics
    /// If a tensor has the wrong shape, dtype or device, or autodiff tracks the logits.
    #[track_caller]
    pub fn sample(&mut self, batch: impl Into<Batch>) -> Sampled {
        self.sample_by(batch.into(), self.config.plan)
    }

    #[track_caller]
    #[cfg_attr(not(feature = "kernels"), allow(unused_variables))]
    pub(crate) fn sample_by(&mut self, batch: Batch, plan: Plan) -> Sampled {
        let (autodiff, [rows, _]) = (batch.logits.is_autodiff(), batch.logits.dims());
        let batch = batch.checked(rows, &self.config, &self.device);
        let sampled = match &mut self.slots {
            Slots::Host(progress) if is_rehearsal(&self.device) => {
                host::sample(&self.config, &self.settings, &mut progress.clone(), batch)
            }
            Slots::Host(progress) => host::sample(&self.config, &self.settings, progress, batch),
            #[cfg(feature = "kernels")]
            Slots::Device(_) if rows == 0 => host::sample(&self.config, &[], &mut [], batch),
            #[cfg(feature = "kernels")]
            Slots::Device(slots) => slots.sample(batch, &self.settings, plan),
        };
        if autodiff { sampled.with_autodiff() } else { sampled }
    }

    /// The probabilities that [`sample`](Self::sample) would draw from. No slot advances, so rows
    /// may share one.
    ///
    /// # Panics
    /// As [`sample`](Self::sample) does.
    ///
    /// ```
    /// # use burn::tensor::{Device, Tensor};
    /// # use burn_fused_ops::{Request, Sampler, SamplerConfig};
    /// # let device = Device::flex();
    /// let mut sampler = Sampler::new(SamplerConfig::new(3, 1), &device)?;
    /// sampler.set_request(0, &Request::default().with_top_k(2))?;
    /// let distribution = sampler.probabilities(Tensor::<2>::from_floats([[4.0, 1.0, 4.0]], &device));
    /// assert_eq!(distribution.values.try_into_vec_as::<f32>()?, [0.5, 0.0, 0.5]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn probabilities(&mut self, batch: impl Into<Batch>) -> Distribution {
        self.distribution(batch.into(), false)
    }

    /// The logarithms of [`probabilities`](Self::probabilities). Exactly the kept tokens are finite,
    /// even those whose probability is too small for f32.
    ///
    /// # Panics
    /// As [`sample`](Self::sample) does.
    #[track_caller]
    pub fn log_probabilities(&mut self, batch: impl Into<Batch>) -> Distribution {
        self.distribution(batch.into(), true)
    }

    #[track_caller]
    fn distribution(&mut self, batch: Batch, log: bool) -> Distribution {
        let (autodiff, [rows, _]) = (batch.logits.is_autodiff(), batch.logits.dims());
        let batch = batch.checked(rows, &self.config, &self.device);
        let Distribution { values, flagged } = match &mut self.slots {
            Slots::Host(progress) => host::distribution(&self.settings, progress, batch, log),
            #[cfg(feature = "kernels")]
            Slots::Device(_) if rows == 0 => host::distribution(&[], &[], batch, log),
            #[cfg(feature = "kernels")]
            Slots::Device(slots) => slots.distribution(batch, &self.settings, log),
        };
        if autodiff {
            return Distribution { values: values.autodiff(), flagged: flagged.autodiff() };
        }
        Distribution { values, flagged }
    }

    pub(crate) fn load(
        &mut self,
        slot: usize,
        settings: Settings,
        progress: Progress,
    ) -> Result<(), Error> {
        match &mut self.slots {
            Slots::Host(slots) => slots[slot] = progress,
            #[cfg(feature = "kernels")]
            Slots::Device(slots) => slots.load(slot, &settings, &progress)?,
        }
        Arc::make_mut(&mut self.settings)[slot] = settings;
        Ok(())
    }

    /// Absent if the slots are on the host.
    pub(crate) fn state(&mut self) -> Option<&mut State> {
        match &mut self.slots {
            Slots::Host(_) => None,
            #[cfg(feature = "kernels")]
            Slots::Device(slots) => Some(&mut slots.state),
        }
    }
}

/// No slot may then advance.
pub(super) fn is_rehearsal(device: &Device) -> bool {
    client(device).as_ref().is_some_and(rehearsal::is_open)
}
