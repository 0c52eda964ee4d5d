#![allow(missing_docs, reason = "the types that `ExtensionType` derives have none")]
#![allow(clippy::large_enum_variant, reason = "made once a call, and `ExtensionType` cannot box")]

use crate::{
    ops::{kv_cache::KvStores, rms_norm::NormOptions},
    support::arguments::MaybeFloat,
};
use burn::backend::{
    Backend, ExtensionType, backend_extension,
    tensor::{FloatTensor, IntTensor},
};

/// The backend trait of [`Rope`](crate::nn::Rope).
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait RopeOps: Backend {
    /// Every method of that module but the next.
    #[fusion(meta = rotated_metadata)]
    fn rope(#[extension_type] inputs: RopeInputs<Self>) -> Rotated<Self>;

    /// [`Rope::forward_latent_cached`](crate::nn::Rope::forward_latent_cached). It returns the stores, the
    /// queries and the keys.
    #[fusion(meta = |stores, inputs| (stores.clone(), inputs.queries.clone(), inputs.keys.clone()))]
    fn rope_latent(
        #[extension_type] stores: KvStores<Self>,
        #[extension_type] inputs: LatentInputs<Self>,
    ) -> (KvStores<Self>, FloatTensor<Self>, FloatTensor<Self>);
}

/// The arguments of [`RopeOps::rope_latent`].
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct LatentInputs<B: Backend> {
    /// `[.., heads, rotary]`.
    pub queries: FloatTensor<B>,
    /// `[.., 1, rotary]`.
    pub keys: FloatTensor<B>,
    /// `[.., 1, latent]`.
    pub latents: FloatTensor<B>,
    /// That of [`Rope::table`](crate::nn::Rope::table).
    pub table: FloatTensor<B>,
    /// An i32 for each token.
    pub positions: IntTensor<B>,
    /// The same.
    pub slots: IntTensor<B>,
    /// Pairs adjacent columns, and not a head's two halves.
    pub interleaved: bool,
}

/// The arguments of [`RopeOps::rope`].
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
#[non_exhaustive]
pub struct RopeInputs<B: Backend> {
    /// `[.., heads, head_size]`, or with `packed_heads` the whole projection.
    pub queries: FloatTensor<B>,
    /// `[.., kv_heads, head_size]`, unless they are packed.
    #[extension_type]
    pub keys: MaybeFloat<B>,
    /// Of the keys' shape, for a `cache`, unless they are packed.
    #[extension_type]
    pub values: MaybeFloat<B>,
    /// That of [`Rope::table`](crate::nn::Rope::table).
    pub table: FloatTensor<B>,
    /// An i32 for each token.
    pub positions: IntTensor<B>,
    /// The norms before the rotation.
    #[extension_type]
    pub norms: HeadNorms<B>,
    /// Where the keys and values are also written.
    #[extension_type]
    pub cache: RopeCache<B>,
    /// Pairs adjacent columns, and not a head's two halves.
    pub interleaved: bool,
    /// Rotates back, as a gradient is.
    pub inverse: bool,
    /// The query heads and the key heads of a packed projection.
    pub packed_heads: Option<[usize; 2]>,
}

impl<B: Backend> RopeInputs<B> {
    /// Queries alone, in the NeoX layout.
    pub fn new(queries: FloatTensor<B>, table: FloatTensor<B>, positions: IntTensor<B>) -> Self {
        Self {
            queries,
            keys: MaybeFloat::None,
            values: MaybeFloat::None,
            table,
            positions,
            norms: HeadNorms::None,
            cache: RopeCache::None,
            interleaved: false,
            inverse: false,
            packed_heads: None,
        }
    }
}

/// The optional norms of [`PackedQkv::with_norms`](crate::PackedQkv::with_norms), on a backend.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub enum HeadNorms<B: Backend> {
    /// No norm.
    None,
    /// The queries' weight and the keys', in one dtype.
    Some(FloatTensor<B>, FloatTensor<B>, NormOptions),
}

/// The optional cache of [`RopeInputs`].
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub enum RopeCache<B: Backend> {
    /// Nothing is cached.
    None,
    /// The stores, and an i32 slot for each token.
    Some(#[extension_type] KvStores<B>, IntTensor<B>),
}

/// Optional [`KvStores`].
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub enum MaybeKvStores<B: Backend> {
    /// No stores.
    None,
    /// The stores.
    Some(#[extension_type] KvStores<B>),
}

/// The results of [`RopeOps::rope`]. Each is there if it went in.
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
#[non_exhaustive]
pub struct Rotated<B: Backend> {
    /// Or the whole packed projection.
    pub queries: FloatTensor<B>,
    /// The keys.
    #[extension_type]
    pub keys: MaybeFloat<B>,
    /// The stores that were written.
    #[extension_type]
    pub stores: MaybeKvStores<B>,
}

#[cfg(feature = "fusion")]
fn rotated_metadata(inputs: &RopeInputsMetadata) -> RotatedMetadata {
    let stores = match &inputs.cache {
        RopeCacheMetadata::None => MaybeKvStoresMetadata::None,
        RopeCacheMetadata::Some(stores, _) => MaybeKvStoresMetadata::Some(stores.clone()),
    };
    RotatedMetadata { queries: inputs.queries.clone(), keys: inputs.keys.clone(), stores }
}
