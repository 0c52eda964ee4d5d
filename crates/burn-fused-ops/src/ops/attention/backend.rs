#![allow(missing_docs, reason = "the types that `ExtensionType` derives have none")]

#[cfg(feature = "fusion")]
use {crate::ops::quantize::rows_metadata, burn::backend::fusion::custom::TensorSpec};

use super::{AttentionOptions, composed};
use crate::{
    ops::{
        kv_cache::{KvCacheConfig, KvStores},
        quantize::{Fp8Rows, QuantizeOps},
    },
    support::arguments::{MaybeFloat, MaybeInt},
};
use burn::{
    backend::{
        Backend, ExtensionType, backend_extension,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::Shape,
};

/// The backend trait of attention.
#[backend_extension(
    Cube: cfg(feature = "kernels"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "fusion")
)]
pub trait AttentionOps: Backend + QuantizeOps {
    /// [`KvCache::attend`](crate::KvCache::attend). It returns the stores and the result.
    #[fusion(meta = |stores, inputs| {
        let shape = output_shape(&inputs.queries.shape, inputs.is_packed, &stores.config);
        (stores.clone(), TensorSpec::new(shape, stores.config.dtype))
    })]
    fn attend(
        #[extension_type] stores: KvStores<Self>,
        #[extension_type] inputs: AttentionInputs<Self>,
    ) -> (KvStores<Self>, FloatTensor<Self>);

    /// [`KvCache::attend_packed_fp8`](crate::KvCache::attend_packed_fp8), whose inputs are packed.
    #[fusion(meta = |stores, inputs| {
        let shape = output_shape(&inputs.queries.shape, inputs.is_packed, &stores.config);
        (stores.clone(), rows_metadata(shape, stores.config.dtype))
    })]
    fn attend_fp8(
        #[extension_type] stores: KvStores<Self>,
        #[extension_type] inputs: AttentionInputs<Self>,
    ) -> (KvStores<Self>, Fp8Rows<Self>) {
        let (stores, output) = Self::attend(stores, inputs);
        (stores, Self::quantize_rows(output, false))
    }

    /// [`KvCache::attend_with`](crate::KvCache::attend_with), whose sinks are in f32. It also returns the
    /// log-sum-exp.
    #[fusion(meta = |stores, inputs, _| {
        let shape = output_shape(&inputs.queries.shape, inputs.is_packed, &stores.config);
        let logs = tokens_and_heads(&shape, inputs.is_packed, &stores.config).into();
        let logs = TensorSpec::new(logs, burn::tensor::DType::F32);
        (stores.clone(), TensorSpec::new(shape, stores.config.dtype), logs)
    })]
    fn attend_with(
        #[extension_type] stores: KvStores<Self>,
        #[extension_type] inputs: AttentionInputs<Self>,
        #[extension_type] sinks: MaybeFloat<Self>,
    ) -> (KvStores<Self>, FloatTensor<Self>, FloatTensor<Self>);

    /// [`ragged_attention`](crate::ragged_attention). It returns the output, then the log-sum-exp.
    #[fusion(meta = |inputs| {
        let ([tokens, heads, _], width) = (inputs.queries.shape.dims(), inputs.values.shape[2]);
        let output = TensorSpec::new([tokens, heads, width].into(), inputs.queries.dtype);
        (output, TensorSpec::new([tokens, heads].into(), burn::tensor::DType::F32))
    })]
    fn ragged_attention(
        #[extension_type] inputs: RaggedInputs<Self>,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// [`merge_attention`](crate::merge_attention). It returns the output, then the log-sum-exp.
    #[fusion(meta = |first, _| (first.output.clone(), first.log_sum_exp.clone()))]
    fn merge_attention(
        #[extension_type] first: AttentionPart<Self>,
        #[extension_type] second: AttentionPart<Self>,
    ) -> (FloatTensor<Self>, FloatTensor<Self>) {
        composed::merge([first, second])
    }
}

/// [`Attended`](crate::Attended), on a backend.
#[derive(ExtensionType, Debug, Clone)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct AttentionPart<B: Backend> {
    /// The weighted values.
    pub output: FloatTensor<B>,
    /// `[tokens, query_heads]`, in f32.
    pub log_sum_exp: FloatTensor<B>,
}

/// The arguments of [`AttentionOps::ragged_attention`].
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct RaggedInputs<B: Backend> {
    /// `[tokens, query_heads, head_size]`.
    pub queries: FloatTensor<B>,
    /// `[tokens, kv_heads, head_size]`.
    pub keys: FloatTensor<B>,
    /// `[tokens, kv_heads, value_size]`.
    pub values: FloatTensor<B>,
    /// In i32, and at least two.
    pub starts: IntTensor<B>,
    /// The settings.
    pub options: AttentionOptions,
}

/// The arguments of [`AttentionOps::attend`].
#[derive(ExtensionType, Debug)]
#[extension_type(fusion: cfg(feature = "fusion"))]
#[non_exhaustive]
pub struct AttentionInputs<B: Backend> {
    /// `[.., query_heads, head_size]`.
    pub queries: FloatTensor<B>,
    /// [`Pages::table`](crate::Pages::table), in i32.
    pub table: IntTensor<B>,
    /// [`Pages::lengths`](crate::Pages::lengths), in i32.
    pub lengths: IntTensor<B>,
    /// [`Pages::starts`](crate::Pages::starts), in i32.
    #[extension_type]
    pub starts: MaybeInt<B>,
    /// Whether `queries` is instead a whole projection, as for
    /// [`attend_packed`](crate::KvCache::attend_packed).
    pub is_packed: bool,
    /// The settings.
    pub options: AttentionOptions,
}

impl<B: Backend> AttentionInputs<B> {
    /// With separate queries, one a sequence, and the default options.
    pub fn new(queries: FloatTensor<B>, table: IntTensor<B>, lengths: IntTensor<B>) -> Self {
        Self {
            queries,
            table,
            lengths,
            starts: MaybeInt::None,
            is_packed: false,
            options: AttentionOptions::default(),
        }
    }
}

pub(super) fn output_shape(queries: &Shape, is_packed: bool, cache: &KvCacheConfig) -> Shape {
    let (mut shape, last) = (queries.clone(), queries.num_dims() - 1);
    shape[last] = if is_packed {
        shape[last] - 2 * cache.kv_heads * cache.head_size
    } else {
        cache.value_size()
    };
    shape
}

pub(super) fn tokens_and_heads(
    output: &Shape,
    is_packed: bool,
    cache: &KvCacheConfig,
) -> [usize; 2] {
    let last = output.num_dims() - 1;
    let heads = if is_packed { output[last] / cache.head_size } else { output[last - 1] };
    [output.num_elements() / (heads * cache.value_size()), heads]
}
