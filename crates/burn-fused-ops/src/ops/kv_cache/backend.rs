#![allow(missing_docs, reason = "the types that `ExtensionType` derives have none")]

#[cfg(feature = "fusion")]
use burn::backend::fusion::custom::TensorSpec;

use super::KvCacheConfig;
use crate::support::error::Error;
use burn::{
    backend::{
        Backend, ExtensionType, backend_extension,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::IntDType,
};

/// The backend trait of [`KvCache`](crate::KvCache) and [`downcast_fp8`](crate::downcast_fp8).
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait KvCacheOps: Backend {
    /// [`KvCache::write`](crate::KvCache::write). It returns the stores that it has written.
    #[fusion(meta = |stores, _| stores.clone())]
    fn scatter_kv(
        #[extension_type] stores: KvStores<Self>,
        #[extension_type] write: KvWrite<Self>,
    ) -> KvStores<Self>;

    /// [`KvCache::gather`](crate::KvCache::gather), by i32 `slots`. It returns the stores, the keys
    /// and the values.
    #[fusion(meta = |stores, slots| {
        let dense = TensorSpec::new(stores.config.dense(slots.shape[0]).into(), stores.config.dtype);
        (stores.clone(), dense.clone(), dense)
    })]
    fn gather_kv(
        #[extension_type] stores: KvStores<Self>,
        slots: IntTensor<Self>,
    ) -> (KvStores<Self>, FloatTensor<Self>, FloatTensor<Self>);
}

/// A [`KvCache`](crate::KvCache), on a backend. Its layout is private.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct KvStores<B: Backend> {
    /// Packed rows in i32 words, written in place whoever shares them. Each op returns them, so that
    /// Fusion keeps its order.
    pub(crate) keys: IntTensor<B>,
    pub(crate) values: IntTensor<B>,
    pub(crate) config: KvCacheConfig,
}

impl<B: Backend> KvStores<B> {
    /// A cache of zeros.
    ///
    /// # Errors
    /// If a size, a scale or the dtype is out of range.
    pub fn zeros(config: KvCacheConfig, device: &B::Device) -> Result<Self, Error> {
        let words = config.store_bytes()?.map(|bytes| bytes.div_ceil(size_of::<i32>()));
        let [keys, values] = words.map(|words| B::int_zeros([words].into(), device, IntDType::I32));
        Ok(Self { keys, values, config })
    }

    /// What it was made with.
    pub fn config(&self) -> KvCacheConfig {
        self.config
    }

    /// Where the keys are read from, and where the values. Both have the keys' width.
    pub(crate) fn sources(&self) -> [&IntTensor<B>; 2] {
        [&self.keys, if self.config.latent_size.is_some() { &self.keys } else { &self.values }]
    }

    /// Between Autodiff and the backend within, which have the same integer tensors.
    #[cfg(feature = "autodiff")]
    pub(crate) fn rebound<A: Backend<IntTensorPrimitive = B::IntTensorPrimitive>>(
        self,
    ) -> KvStores<A> {
        KvStores { keys: self.keys, values: self.values, config: self.config }
    }
}

/// Keys and values on their way to [`KvStores`]. A token goes to the slot `id × mult + offset`, and is
/// skipped if its id is negative or there is no such slot.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
#[non_exhaustive]
pub struct KvWrite<B: Backend> {
    /// `[.., kv_heads, head_size]`.
    pub keys: FloatTensor<B>,
    /// Of the same shape.
    pub values: FloatTensor<B>,
    /// An i32 for each token.
    pub ids: IntTensor<B>,
    /// 1 or more.
    pub mult: usize,
    /// The slot of id 0.
    pub offset: usize,
}

impl<B: Backend> KvWrite<B> {
    /// With each token's slot as its id.
    pub fn new(keys: FloatTensor<B>, values: FloatTensor<B>, slots: IntTensor<B>) -> Self {
        Self { keys, values, ids: slots, mult: 1, offset: 0 }
    }
}
