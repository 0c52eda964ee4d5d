//! Rotary position embedding.

#[cfg(feature = "autodiff")]
mod autodiff;
mod backend;
mod call;
#[cfg(feature = "kernels")]
mod cube;
#[cfg(feature = "flex")]
mod fallback;
mod hugging_face;
mod latent;
mod table;
mod tune;

pub use backend::{
    HeadNorms, LatentInputs, MaybeKvStores, RopeCache, RopeInputs, RopeOps, Rotated,
};
pub use call::shortest_table;
pub use table::{RopeConfig, RopeScaling, Yarn};
pub use tune::RopeCalls;

use crate::{
    ops::{kv_cache::KvCache, rms_norm::NormOptions},
    support::check::Op,
};
use burn::{
    module::Module,
    tensor::{DType, Int, Tensor},
};
use call::Call;

pub(crate) const ROPE: Op = Op("rope");

/// Rotates queries and keys by their tokens' positions, in one launch, and in place where nothing
/// shares them.
///
/// Heads are `[.., heads, head_size]`, and `positions` has one value for each token of the leading
/// dimensions. A position outside the table gives NaN for that token, and writes no cache. For Burn's
/// `[batch, heads, tokens, head_size]`, use [`RotaryEncoding`](crate::nn::RotaryEncoding).
///
/// As in Burn, the table is a constant of the model, and is not in its record.
///
/// Each method panics if a tensor has the wrong shape, dtype or device. Those that write a cache have no
/// gradient, and panic if autodiff tracks one.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::nn::RopeConfig;
///
/// let device = Device::flex();
/// let rope = RopeConfig::new(64, 2048).init(&device)?;
/// let (queries, keys) = (Tensor::<3>::ones([2, 8, 64], &device), Tensor::ones([2, 2, 64], &device));
/// let (queries, keys) = rope.forward(queries, keys, Tensor::from_ints([0, 1], &device));
/// assert_eq!((queries.dims(), keys.dims()), ([2, 8, 64], [2, 2, 64]));
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Rope {
    table: Tensor<2>,
    interleaved: bool,
}

/// How a packed projection splits into heads: the queries, then the keys, then the values.
///
/// ```
/// # use burn::tensor::*;
/// # use burn_fused_ops::{nn::*, *};
/// # let device = Device::flex();
/// let weight = Tensor::<1>::ones([64], &device);
/// let heads = PackedQkv::new(8, 2).with_norms(weight.clone(), weight, 1e-6);
/// let (rope, qkv) = (RopeConfig::new(64, 16).init(&device)?, Tensor::<2>::ones([1, 12 * 64], &device));
/// assert_eq!(rope.forward_packed(qkv, &heads, upload(&[3], &device)).dims(), [1, 768]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PackedQkv {
    /// The query heads.
    pub query_heads: usize,
    /// The key heads, and as many value heads.
    pub kv_heads: usize,
    norms: Option<([Tensor<1>; 2], NormOptions)>,
}

impl PackedQkv {
    /// Heads with no norm.
    pub fn new(query_heads: usize, kv_heads: usize) -> Self {
        Self { query_heads, kv_heads, norms: None }
    }

    /// Takes the RMS norm of each query and key head before the rotation, as Qwen3 and Gemma 3 do.
    /// The two weights have one dtype.
    #[must_use]
    pub fn with_norms(
        self,
        query_weight: Tensor<1>,
        key_weight: Tensor<1>,
        options: impl Into<NormOptions>,
    ) -> Self {
        Self { norms: Some(([query_weight, key_weight], options.into())), ..self }
    }
}

impl Rope {
    /// Uses your own `[max_positions, rotary_dim]` table: in each row the cosines, then the sines.
    ///
    /// # Panics
    /// If the table is not f32, or is empty, or has an odd width.
    #[track_caller]
    pub fn from_table(table: Tensor<2>, interleaved: bool) -> Self {
        let dims @ [positions, rotary] = table.dims();
        ROPE.expect(table.dtype() == DType::F32, format_args!("a table in f32"), table.dtype());
        ROPE.expect(
            positions * rotary > 0 && rotary.is_multiple_of(2),
            format_args!("a table with rows of an even width"),
            dims,
        );
        Self { table, interleaved }
    }

    /// The table.
    pub fn table(&self) -> Tensor<2> {
        self.table.clone()
    }

    /// Rotates queries and keys, which may have different numbers of heads.
    #[track_caller]
    pub fn forward<const D: usize>(
        &self,
        queries: Tensor<D>,
        keys: Tensor<D>,
        positions: Tensor<1, Int>,
    ) -> (Tensor<D>, Tensor<D>) {
        Call::separate(self, queries, positions).with_keys(keys, None).run_pair(None)
    }

    /// Rotates one tensor of heads.
    #[track_caller]
    pub fn forward_queries<const D: usize>(
        &self,
        queries: Tensor<D>,
        positions: Tensor<1, Int>,
    ) -> Tensor<D> {
        Call::separate(self, queries, positions).run(None).0
    }

    /// As [`forward`](Self::forward), and also writes each token's rotated keys and its values to its
    /// slot of `cache`. A slot of -1, or out of range, is skipped.
    #[track_caller]
    pub fn forward_cached<const D: usize>(
        &self,
        [queries, keys, values]: [Tensor<D>; 3],
        positions: Tensor<1, Int>,
        cache: &mut KvCache,
        slots: Tensor<1, Int>,
    ) -> (Tensor<D>, Tensor<D>) {
        Call::separate(self, queries, positions)
            .with_keys(keys, Some(values))
            .run_pair(Some((cache, slots)))
    }

    /// Takes a whole projection, `[.., (query_heads + 2 × kv_heads) × head_size]`, and returns it with
    /// its queries and keys rotated. Views of one tensor share it, so unlike them it can be written
    /// in place.
    #[track_caller]
    pub fn forward_packed<const D: usize>(
        &self,
        qkv: Tensor<D>,
        heads: &PackedQkv,
        positions: Tensor<1, Int>,
    ) -> Tensor<D> {
        Call::packed(self, qkv, heads, positions).run(None).0
    }

    /// As [`forward_packed`](Self::forward_packed), with the write of
    /// [`forward_cached`](Self::forward_cached).
    ///
    /// ```
    /// use burn::tensor::{DType, Device, Tensor};
    /// use burn_fused_ops::{KvCache, KvCacheConfig, PackedQkv, nn::RopeConfig, upload};
    ///
    /// let device = Device::flex();
    /// let rope = RopeConfig::new(64, 2048).init(&device)?;
    /// let mut cache = KvCache::new(KvCacheConfig::new([4, 16], [2, 64], DType::F32), &device)?;
    /// let (qkv, slots) = (Tensor::<2>::ones([1, 12 * 64], &device), upload(&[17], &device));
    /// rope.forward_packed_cached(qkv, &PackedQkv::new(8, 2), upload(&[0], &device), &mut cache, slots.clone());
    /// assert_eq!(cache.gather(slots).0.sum().into_scalar::<f32>(), 128.0);
    /// # Ok::<(), burn_fused_ops::Error>(())
    /// ```
    #[track_caller]
    pub fn forward_packed_cached<const D: usize>(
        &self,
        qkv: Tensor<D>,
        heads: &PackedQkv,
        positions: Tensor<1, Int>,
        cache: &mut KvCache,
        slots: Tensor<1, Int>,
    ) -> Tensor<D> {
        Call::packed(self, qkv, heads, positions).run(Some((cache, slots))).0
    }
}
