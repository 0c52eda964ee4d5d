//! Untracked tensors pass through to the inner backend's kernels. With a tracked one, an op is
//! composed of Burn's own, or refused; the ops on state refuse in their tensor functions.

use super::{
    MaybeFloat, MaybeInt, Placement, RopeSettings, RopeSources, Rotated, StoreLayout, composed,
};
use crate::{
    Activation, Filter, FusedOps, NormOptions, Plan, SoftmaxOptions, check::Op, mask::MASK,
    softmax::SOFTMAX,
};
use burn::backend::{
    Autodiff, AutodiffBackend,
    autodiff::checkpoint::strategy::CheckpointStrategy,
    ops::FloatTensorOps,
    tensor::{FloatTensor, IntTensor},
};
use burn::tensor::DType;

impl<B: FusedOps, C: CheckpointStrategy> FusedOps for Autodiff<B, C> {
    fn temperature_softmax(
        logits: FloatTensor<Self>,
        temperature: FloatTensor<Self>,
        options: SoftmaxOptions,
    ) -> FloatTensor<Self> {
        let logits = untracked::<B, C>(SOFTMAX, "logits", logits);
        let temperature = untracked::<B, C>(SOFTMAX, "temperature", temperature);
        Self::from_inner(B::temperature_softmax(logits, temperature, options))
    }

    fn top_k_top_p(
        logits: FloatTensor<Self>,
        filter: Filter<Self>,
        plan: Plan,
    ) -> FloatTensor<Self> {
        let inner = |p: FloatTensor<Self>| untracked::<B, C>(MASK, "top_p", p);
        let filter = match filter {
            Filter::TopK(k) => Filter::TopK(k),
            Filter::TopP(p) => Filter::TopP(inner(p)),
            Filter::Both(k, p) => Filter::Both(k, inner(p)),
        };
        Self::from_inner(B::top_k_top_p(untracked::<B, C>(MASK, "logits", logits), filter, plan))
    }

    fn rms_norm(
        input: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> FloatTensor<Self> {
        if input.is_tracked() || weight.is_tracked() {
            return composed::rms_norm::<Self>(input, weight, options);
        }
        Self::from_inner(B::rms_norm(
            Self::inner(input),
            Self::inner(weight),
            inner_maybe(output),
            options,
        ))
    }

    fn add_rms_norm(
        input: FloatTensor<Self>,
        residual: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        output: MaybeFloat<Self>,
        options: NormOptions,
    ) -> (FloatTensor<Self>, FloatTensor<Self>) {
        if input.is_tracked() || residual.is_tracked() || weight.is_tracked() {
            let residual = Self::float_add(input, residual);
            return (composed::rms_norm::<Self>(residual.clone(), weight, options), residual);
        }
        let [input, residual, weight] = [input, residual, weight].map(Self::inner);
        <[_; 2]>::from(B::add_rms_norm(input, residual, weight, inner_maybe(output), options))
            .map(Self::from_inner)
            .into()
    }

    fn activate(
        input: FloatTensor<Self>,
        output: MaybeFloat<Self>,
        activation: Activation,
    ) -> FloatTensor<Self> {
        if input.is_tracked() {
            return composed::activate::<Self>(input, activation);
        }
        Self::from_inner(B::activate(Self::inner(input), inner_maybe(output), activation))
    }

    fn concat_heads(left: FloatTensor<Self>, right: FloatTensor<Self>) -> FloatTensor<Self> {
        if left.is_tracked() || right.is_tracked() {
            return composed::concat_heads::<Self>(left, right);
        }
        Self::from_inner(B::concat_heads(Self::inner(left), Self::inner(right)))
    }

    fn rope(
        rotated: Rotated<Self>,
        sources: RopeSources<Self>,
        settings: RopeSettings,
    ) -> Rotated<Self> {
        let rotated = Rotated {
            queries: Self::inner(rotated.queries),
            keys: inner_maybe(rotated.keys),
            key_store: MaybeInt::new(rotated.key_store.get()),
            value_store: MaybeInt::new(rotated.value_store.get()),
        };
        let sources = RopeSources {
            table: Self::inner(sources.table),
            positions: sources.positions,
            query_weight: inner_maybe(sources.query_weight),
            key_weight: inner_maybe(sources.key_weight),
            values: inner_maybe(sources.values),
            slots: MaybeInt::new(sources.slots.get()),
        };
        let Rotated { queries, keys, key_store, value_store } = B::rope(rotated, sources, settings);
        Rotated {
            queries: Self::from_inner(queries),
            keys: MaybeFloat::new(keys.get().map(Self::from_inner)),
            key_store: MaybeInt::new(key_store.get()),
            value_store: MaybeInt::new(value_store.get()),
        }
    }

    fn scatter_kv(
        key_store: IntTensor<B>,
        value_store: IntTensor<B>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        ids: IntTensor<B>,
        layout: StoreLayout,
        placement: Placement,
    ) -> (IntTensor<B>, IntTensor<B>) {
        B::scatter_kv(
            key_store,
            value_store,
            Self::inner(keys),
            Self::inner(values),
            ids,
            layout,
            placement,
        )
    }

    fn gather_kv(
        key_store: IntTensor<B>,
        value_store: IntTensor<B>,
        ids: IntTensor<B>,
        layout: StoreLayout,
        shape: [usize; 3],
        dtype: DType,
    ) -> (IntTensor<B>, IntTensor<B>, FloatTensor<Self>, FloatTensor<Self>) {
        let (key_store, value_store, keys, values) =
            B::gather_kv(key_store, value_store, ids, layout, shape, dtype);
        (key_store, value_store, Self::from_inner(keys), Self::from_inner(values))
    }

    fn upload(target: IntTensor<B>, values: Vec<i32>) -> IntTensor<B> {
        B::upload(target, values)
    }
}

fn untracked<B: FusedOps, C: CheckpointStrategy>(
    op: Op,
    name: &str,
    tensor: FloatTensor<Autodiff<B, C>>,
) -> FloatTensor<B> {
    op.untracked(name, tensor.is_tracked());
    Autodiff::<B, C>::inner(tensor)
}

fn inner_maybe<B: FusedOps, C: CheckpointStrategy>(
    tensor: MaybeFloat<Autodiff<B, C>>,
) -> MaybeFloat<B> {
    MaybeFloat::new(tensor.get().map(Autodiff::<B, C>::inner))
}
