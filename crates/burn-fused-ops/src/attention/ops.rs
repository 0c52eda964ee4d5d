//! Attention's backend extension. It is apart from `FusedOps`, as a cache's layout is private.

use super::AttentionOptions;
use crate::{KvCacheConfig, ops::StoreLayout};
use burn::{
    backend::{
        Backend, backend_extension,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::Shape,
};

#[derive(Debug, Clone)]
pub struct Settings {
    pub cache: KvCacheConfig,
    pub layout: StoreLayout,
    /// Of the queries.
    pub heads: usize,
    /// Whether the queries are the first heads of a projection.
    #[cfg_attr(not(feature = "kernels"), allow(dead_code))]
    pub is_packed: bool,
    /// Of the output.
    pub shape: Shape,
    pub options: AttentionOptions,
}

impl Settings {
    pub fn scale(&self) -> f32 {
        self.options.scale.unwrap_or((self.cache.head_size as f32).sqrt().recip())
    }
}

#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Fusion: cfg(feature = "fusion")
)]
pub trait AttentionOps: Backend {
    /// The stores are returned first, so that Fusion keeps their ops in order.
    #[fusion(meta = |keys, values, _, _, _, settings| {
        let (shape, dtype) = (settings.shape.clone(), settings.cache.dtype);
        (keys.clone(), values.clone(), burn::backend::fusion::custom::TensorSpec::new(shape, dtype))
    })]
    fn attend(
        key_store: IntTensor<Self>,
        value_store: IntTensor<Self>,
        queries: FloatTensor<Self>,
        table: IntTensor<Self>,
        lengths: IntTensor<Self>,
        settings: Settings,
    ) -> (IntTensor<Self>, IntTensor<Self>, FloatTensor<Self>);
}
