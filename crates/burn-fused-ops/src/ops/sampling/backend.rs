#![allow(missing_docs, reason = "the types that `ExtensionType` derives have none")]
#![allow(clippy::large_enum_variant, reason = "made once a step, and `ExtensionType` cannot box")]

use super::{Request, SamplerConfig};
use crate::{
    support::{
        arguments::{MaybeFloat, MaybeInt},
        error::Error,
        from_host::flat,
    },
    tune::Plan,
};
#[cfg(feature = "fusion")]
use burn::{backend::fusion::custom::TensorSpec, tensor::DType};
use burn::{
    backend::{
        Backend, ExtensionType, TensorMetadata, backend_extension,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::Slice,
};
use fused_ops_kernels::sampling::Settings;
use std::sync::Arc;

/// The backend trait of the mask and the sampler.
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait SamplingOps: Backend {
    /// [`top_k_top_p`](crate::top_k_top_p).
    #[fusion(dtype = logits, shape = logits)]
    fn top_k_top_p(
        logits: FloatTensor<Self>,
        #[extension_type] filter: Filter<Self>,
        plan: Plan,
    ) -> FloatTensor<Self>;

    /// [`Sampler::sample`](crate::Sampler::sample). It returns the state that it has advanced.
    #[fusion(meta = |state, inputs| (state.clone(), drawn_metadata(state, inputs)))]
    fn sample(
        #[extension_type] state: SamplerState<Self>,
        #[extension_type] inputs: SamplerInputs<Self>,
    ) -> (SamplerState<Self>, Drawn<Self>);

    /// [`Sampler::verify`](crate::Sampler::verify). The logits have a row for each position. It returns the
    /// state, tokens of `[rows, drafts + 1]`, and how many of those each row emitted.
    #[fusion(meta = |state, inputs, drafts| {
        let [rows, most] = drafts.tokens.shape.dims();
        let counts = TensorSpec::new([rows].into(), DType::I32);
        let tokens = TensorSpec::new([rows, most + 1].into(), DType::I32);
        (state.clone(), DrawnMetadata { tokens, flagged: counts.clone(), ..drawn_metadata(state, inputs) }, counts)
    })]
    fn verify(
        #[extension_type] state: SamplerState<Self>,
        #[extension_type] inputs: SamplerInputs<Self>,
        #[extension_type] drafts: DraftInputs<Self>,
    ) -> (SamplerState<Self>, Drawn<Self>, IntTensor<Self>);

    /// [`Sampler::look_up`](crate::Sampler::look_up), for i32 slots. It returns the state, the tokens and
    /// their counts.
    #[fusion(meta = |state, slots, most| {
        let tokens = TensorSpec::new([slots.shape[0], *most].into(), DType::I32);
        (state.clone(), tokens, TensorSpec::new(slots.shape.clone(), DType::I32))
    })]
    fn look_up(
        #[extension_type] state: SamplerState<Self>,
        slots: IntTensor<Self>,
        most: usize,
    ) -> (SamplerState<Self>, IntTensor<Self>, IntTensor<Self>);

    /// [`Sampler::probabilities`](crate::Sampler::probabilities), or with `log` their logarithms. It
    /// returns the state, the f32 values and the i32 flags.
    #[fusion(meta = |state, inputs, _| {
        let shape = &inputs.logits.shape;
        (state.clone(), TensorSpec::new(shape.clone(), DType::F32), TensorSpec::new([shape[0]].into(), DType::I32))
    })]
    fn distribution(
        #[extension_type] state: SamplerState<Self>,
        #[extension_type] inputs: SamplerInputs<Self>,
        log: bool,
    ) -> (SamplerState<Self>, FloatTensor<Self>, IntTensor<Self>);
}

/// The filters of [`SamplingOps::top_k_top_p`]: k in i32, and p in f32.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub enum Filter<B: Backend> {
    /// Top-k alone.
    TopK(IntTensor<B>),
    /// Top-p alone.
    TopP(FloatTensor<B>),
    /// Top-k, then top-p.
    Both(IntTensor<B>, FloatTensor<B>),
}

impl<B: Backend> Filter<B> {
    pub(crate) fn into_parts(self) -> (Option<IntTensor<B>>, Option<FloatTensor<B>>) {
        match self {
            Self::TopK(k) => (Some(k), None),
            Self::TopP(p) => (None, Some(p)),
            Self::Both(k, p) => (Some(k), Some(p)),
        }
    }
}

/// The slots of a [`Sampler`](crate::Sampler), on a backend. Their layout is private.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct SamplerState<B: Backend> {
    /// Written in place whoever shares them. Each op returns them, so that Fusion keeps its order.
    pub(super) words: IntTensor<B>,
    pub(super) config: SamplerConfig,
    /// What the words were made from, for a backend that samples on the host.
    pub(super) settings: Arc<Vec<Settings>>,
}

impl<B: Backend> SamplerState<B> {
    /// With the default request in every slot.
    ///
    /// # Errors
    /// If a capacity is out of range.
    pub fn new(config: SamplerConfig, device: &B::Device) -> Result<Self, Error> {
        config.validate()?;
        let settings = (0..config.slots).map(|_| Request::default().settings(&config));
        let settings: Vec<Settings> = settings.collect::<Result<_, _>>()?;
        let words = B::int_from_data(flat(config.encode(&settings)), device);
        Ok(Self { words, config, settings: Arc::new(settings) })
    }

    /// [`Sampler::set_request`](crate::Sampler::set_request).
    ///
    /// # Errors
    /// If there is no such slot, or the sampler cannot serve the request.
    pub fn set_request(&mut self, slot: usize, request: &Request) -> Result<(), Error> {
        self.config.require_slot(slot)?;
        let (settings, progress) = request.start(&self.config)?;
        let words: Vec<i32> = bytemuck::cast_vec(self.config.layout().encode(&settings, &progress));
        let range = Slice::from(slot * words.len()..(slot + 1) * words.len());
        let words = B::int_from_data(flat(words), &self.words.device());
        self.words = B::int_slice_assign(self.words.clone(), &[range], words);
        Arc::make_mut(&mut self.settings)[slot] = settings;
        Ok(())
    }
}

/// A [`Batch`](crate::Batch), on a backend.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
#[non_exhaustive]
pub struct SamplerInputs<B: Backend> {
    /// `[rows, vocab]`.
    pub logits: FloatTensor<B>,
    /// In i32.
    #[extension_type]
    pub slots: MaybeInt<B>,
    /// In i32 or u32.
    #[extension_type]
    pub grammar: MaybeInt<B>,
}

impl<B: Backend> SamplerInputs<B> {
    /// With no map of slots and no grammar mask.
    pub fn new(logits: FloatTensor<B>) -> Self {
        Self { logits, slots: MaybeInt::None, grammar: MaybeInt::None }
    }
}

/// [`Drafts`](crate::Drafts), on a backend, in i32 and f32.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
#[non_exhaustive]
pub struct DraftInputs<B: Backend> {
    /// `[rows, drafts]`.
    pub tokens: IntTensor<B>,
    /// For each row.
    #[extension_type]
    pub counts: MaybeInt<B>,
    /// `[rows, drafts, vocab]`.
    #[extension_type]
    pub probabilities: MaybeFloat<B>,
    /// At least one, if any.
    #[extension_type]
    pub end_tokens: MaybeInt<B>,
}

impl<B: Backend> DraftInputs<B> {
    /// With nothing but tokens.
    pub fn new(tokens: IntTensor<B>) -> Self {
        Self {
            tokens,
            counts: MaybeInt::None,
            probabilities: MaybeFloat::None,
            end_tokens: MaybeInt::None,
        }
    }
}

/// A [`Sampled`](crate::Sampled), on a backend.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
#[non_exhaustive]
pub struct Drawn<B: Backend> {
    /// Each row's token id.
    pub tokens: IntTensor<B>,
    /// 1 where a row drew nothing.
    pub flagged: IntTensor<B>,
    /// Present if the sampler's config has logprobs.
    #[extension_type]
    pub logprobs: MaybeLogprobs<B>,
}

/// Optional [`Logprobs`](crate::Logprobs), on a backend.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub enum MaybeLogprobs<B: Backend> {
    /// The sampler gives none.
    None,
    /// The drawn token's logprob, the top tokens, and their logprobs.
    Some(FloatTensor<B>, IntTensor<B>, FloatTensor<B>),
}

#[cfg(feature = "fusion")]
fn drawn_metadata(state: &SamplerStateMetadata, inputs: &SamplerInputsMetadata) -> DrawnMetadata {
    let rows = inputs.logits.shape[0];
    let column = |dtype: DType| TensorSpec::new([rows].into(), dtype);
    let top = |dtype: DType| TensorSpec::new([rows, state.config.top_n].into(), dtype);
    let logprobs = state.config.logprobs.map_or(MaybeLogprobsMetadata::None, |_| {
        MaybeLogprobsMetadata::Some(column(DType::F32), top(DType::I32), top(DType::F32))
    });
    DrawnMetadata { tokens: column(DType::I32), flagged: column(DType::I32), logprobs }
}
