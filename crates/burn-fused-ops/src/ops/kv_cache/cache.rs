use super::{
    KvCacheOps,
    stores::{Stores, require_elements, require_scales},
};
use crate::support::{
    arguments::to_i32,
    check::Op,
    error::{Error, is_float, require, require_buffer, require_dtype, within},
    state::State,
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Int, Tensor},
};
use std::sync::atomic::{AtomicU64, Ordering};

pub(super) const CACHE: Op = Op("KvCache");

/// The size and the format of a [`KvCache`].
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::*;
/// # let device = Device::flex();
/// let config = KvCacheConfig::new([64, 16], [8, 128], DType::BF16).with_fp8(0.1, 0.1);
/// assert_eq!(KvCache::new(config, &device)?.config().pages, 64);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct KvCacheConfig {
    /// How many pages there are.
    pub pages: usize,
    /// The slots in a page.
    pub page_size: usize,
    /// The key heads of a token, and as many value heads.
    pub kv_heads: usize,
    /// The columns of a head.
    pub head_size: usize,
    /// The model's dtype, in which keys and values are written and gathered.
    pub dtype: DType,
    /// With a key scale and a value scale, the cache holds `x / scale` in FP8 e4m3.
    pub fp8_scales: Option<[f32; 2]>,
    /// In a [latent](Self::latent) cache, the first columns of a key, which are also its value.
    pub latent_size: Option<usize>,
}

impl KvCacheConfig {
    /// A cache in the model's dtype.
    pub fn new(
        [pages, page_size]: [usize; 2],
        [kv_heads, head_size]: [usize; 2],
        dtype: DType,
    ) -> Self {
        Self { pages, page_size, kv_heads, head_size, dtype, fp8_scales: None, latent_size: None }
    }

    /// A cache for latent attention (MLA). A token has one key: its latent, which is also its value, and
    /// then its rotary part. [`Rope::forward_latent_cached`](crate::nn::Rope::forward_latent_cached)
    /// writes it. In FP8 its two scales must be equal.
    pub fn latent(pages: [usize; 2], [latent, rotary]: [usize; 2], dtype: DType) -> Self {
        Self {
            latent_size: Some(latent),
            ..Self::new(pages, [1, latent.saturating_add(rotary)], dtype)
        }
    }

    /// Sets [`fp8_scales`](Self::fp8_scales).
    #[must_use]
    pub fn with_fp8(self, key_scale: f32, value_scale: f32) -> Self {
        Self { fp8_scales: Some([key_scale, value_scale]), ..self }
    }

    /// Of one store, if the settings are in range.
    pub(super) fn elements(&self) -> Result<usize, Error> {
        require(is_float(self.dtype), "dtype", "f32, f16 or bf16", self.dtype.name())?;
        self.fp8_scales.map_or(Ok(()), require_scales)?;
        if let Some(latent) = self.latent_size {
            within("kv_heads", self.kv_heads, 1..=1)?;
            within("latent_size", latent, 1..=self.head_size.saturating_sub(1))?;
            let [key, value] = self.fp8_scales.unwrap_or_default();
            require(key == value, "value_scale", format_args!("the key scale, {key}"), value)?;
        }
        require_elements(&[
            ("pages", self.pages),
            ("page_size", self.page_size),
            ("kv_heads", self.kv_heads),
            ("head_size", self.head_size),
        ])
    }

    /// Of the keys' store and of the values'. A latent cache has no use for the second.
    pub(super) fn store_bytes(&self) -> Result<[usize; 2], Error> {
        let bytes = self.elements()? * self.stored_dtype().size();
        Ok([bytes, if self.latent_size.is_some() { 1 } else { bytes }])
    }

    pub(crate) fn value_size(&self) -> usize {
        self.latent_size.unwrap_or(self.head_size)
    }

    pub(crate) fn stored_dtype(&self) -> DType {
        if self.fp8_scales.is_some() { DType::U8 } else { self.dtype }
    }

    pub(super) fn slots(&self) -> usize {
        self.pages * self.page_size
    }

    /// The shape of the keys of `tokens` tokens.
    pub(super) fn dense(&self, tokens: usize) -> [usize; 3] {
        [tokens, self.kv_heads, self.head_size]
    }
}

/// One layer's keys and values, by slot, where `slot = page × page_size + offset`.
///
/// Its layout is private, and it is always written in place. It may move between threads; its first
/// call on a new one waits for its earlier work. [`Rope`](crate::nn::Rope) writes it in the launch
/// that rotates the keys.
///
/// ```
/// use burn::tensor::{DType, Device, Tensor};
/// use burn_fused_ops::{KvCache, KvCacheConfig, upload};
///
/// let device = Device::flex();
/// let mut cache = KvCache::new(KvCacheConfig::new([4, 16], [1, 2], DType::F32).with_fp8(1.0, 0.5), &device)?;
/// let heads = Tensor::<3>::from_floats([[[17.0, 1000.0]]], &device);
/// cache.write(heads.clone(), heads, upload(&[33], &device));
/// let (keys, values) = cache.gather(upload(&[33], &device));
/// assert_eq!(keys.try_into_vec_as::<f32>()?, [16.0, 448.0]);
/// assert_eq!(values.try_into_vec_as::<f32>()?, [16.0, 224.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    /// Tells a captured graph whether this is still the cache that it writes.
    pub(crate) id: u64,
    pub(crate) stores: Stores<State>,
}

impl KvCache {
    /// A cache of zeros.
    ///
    /// # Errors
    /// If a size is 0 or too large, a scale is not from 1e-18 to 1e18, the device lacks the dtype, or
    /// memory is short.
    pub fn new(config: KvCacheConfig, device: &Device) -> Result<Self, Error> {
        require_dtype(config.dtype, device)?;
        require_buffer(config.elements()?, config.stored_dtype(), device)?;
        let [keys, values] = config.store_bytes()?;
        let states = [State::zeros(CACHE, keys, device)?, State::zeros(CACHE, values, device)?];
        static MADE: AtomicU64 = AtomicU64::new(0);
        Ok(Self { id: MADE.fetch_add(1, Ordering::Relaxed), stores: Stores { states, config } })
    }

    /// What it was made with.
    pub fn config(&self) -> KvCacheConfig {
        self.stores.config
    }

    /// Reports any write since the last check that failed, as when memory ran out or a kernel did not
    /// compile. A [`Decoder`](crate::Decoder) checks its caches by itself.
    ///
    /// # Errors
    /// With the cause. Those writes, and any after them, are lost. What the cache held before is kept,
    /// and it can be written again.
    pub fn check(&mut self) -> Result<(), Error> {
        State::check_all(&mut self.stores.states)
    }

    /// Writes each token's `[.., kv_heads, head_size]` keys and values to its slot, with no rotation.
    /// A slot of -1, or out of range, is skipped. Tokens must not share a slot.
    ///
    /// # Panics
    /// If a tensor has the wrong shape, dtype or device, autodiff tracks it, or the cache is latent.
    #[track_caller]
    pub fn write<const D: usize>(
        &mut self,
        keys: Tensor<D>,
        values: Tensor<D>,
        slots: Tensor<1, Int>,
    ) {
        self.refuse_latent(CACHE);
        self.check_heads(CACHE, CACHE.heads("keys", &keys), keys.dtype(), &keys.device());
        self.stores.scatter(CACHE, [keys, values], slots, [1, 0]);
    }

    /// The keys and the values in `slots`, each `[slots, kv_heads, head_size]` in the model's dtype.
    /// A slot out of range gives zeros. The values of a latent cache are its latents.
    ///
    /// # Panics
    /// If `slots` is on another device.
    #[track_caller]
    pub fn gather(&mut self, slots: Tensor<1, Int>) -> (Tensor<3>, Tensor<3>) {
        let (device, config) = (slots.device(), self.config());
        let (shape, dtype) = (config.dense(slots.dims()[0]), config.dtype);
        CACHE.same_device("the slots", device.clone(), self.stores.states[0].device());
        CACHE.buffer(shape.iter().product(), dtype, &device);
        if shape[0] == 0 {
            let empty = |width| Tensor::empty([0, config.kv_heads, width], (&device, dtype));
            return (empty(config.head_size), empty(config.value_size()));
        }
        let slots = to_i32(slots).into_dispatch();
        let (stores, keys, values) = Dispatch::gather_kv(self.stores.lend(), slots);
        self.stores.restore(stores);
        (
            Tensor::from_dispatch(keys),
            Tensor::from_dispatch(values).narrow(2, 0, config.value_size()),
        )
    }

    #[track_caller]
    pub(crate) fn refuse_latent(&self, op: Op) {
        let is_latent = self.config().latent_size.is_some();
        op.expect(
            !is_latent,
            format_args!("a cache of keys and values"),
            format_args!("a latent one"),
        );
    }

    #[track_caller]
    pub(crate) fn check_heads(
        &self,
        op: Op,
        [_, heads, head_size]: [usize; 3],
        dtype: DType,
        device: &Device,
    ) {
        let config = self.config();
        let wanted = ([config.kv_heads, config.head_size], config.dtype);
        let found = ([heads, head_size], dtype);
        op.expect(found == wanted, format_args!("the cache's heads and dtype, {wanted:?}"), found);
        op.same_device("the cache", self.stores.states[0].device().clone(), device);
    }
}
