use super::{
    ATTEND, AttentionInputs, AttentionOps, AttentionPart, RaggedInputs, composed, ragged::RAGGED,
};
use crate::{
    ops::{kv_cache::KvStores, quantize::Fp8Rows},
    support::{
        arguments::{MaybeFloat, MaybeInt},
        autodiff::{inner_maybe, untracked},
    },
};
use burn::backend::{
    Autodiff, AutodiffBackend, autodiff::checkpoint::strategy::CheckpointStrategy,
    tensor::FloatTensor,
};

impl<B: AttentionOps, C: CheckpointStrategy> AttentionOps for Autodiff<B, C> {
    fn attend(
        stores: KvStores<Self>,
        inputs: AttentionInputs<Self>,
    ) -> (KvStores<Self>, FloatTensor<Self>) {
        let (stores, output) = B::attend(stores.rebound(), inputs.inner());
        (stores.rebound(), Self::from_inner(output))
    }

    fn attend_fp8(
        stores: KvStores<Self>,
        inputs: AttentionInputs<Self>,
    ) -> (KvStores<Self>, Fp8Rows<Self>) {
        let (stores, output) = B::attend_fp8(stores.rebound(), inputs.inner());
        (stores.rebound(), Fp8Rows::outer(output))
    }

    fn attend_with(
        stores: KvStores<Self>,
        inputs: AttentionInputs<Self>,
        sinks: MaybeFloat<Self>,
    ) -> (KvStores<Self>, FloatTensor<Self>, FloatTensor<Self>) {
        let (stores, output, logs) =
            B::attend_with(stores.rebound(), inputs.inner(), inner_maybe(sinks));
        (stores.rebound(), Self::from_inner(output), Self::from_inner(logs))
    }

    fn ragged_attention(inputs: RaggedInputs<Self>) -> (FloatTensor<Self>, FloatTensor<Self>) {
        let RaggedInputs { queries, keys, values, starts, options } = inputs;
        let [queries, keys, values] =
            [queries, keys, values].map(|heads| untracked::<B, C>(RAGGED, "heads", heads));
        let (output, logs) =
            B::ragged_attention(RaggedInputs { queries, keys, values, starts, options });
        (Self::from_inner(output), Self::from_inner(logs))
    }

    fn merge_attention(
        first: AttentionPart<Self>,
        second: AttentionPart<Self>,
    ) -> (FloatTensor<Self>, FloatTensor<Self>) {
        let parts = [first, second];
        if parts.iter().any(|part| part.output.is_tracked() || part.log_sum_exp.is_tracked()) {
            return composed::merge(parts);
        }
        let [first, second] =
            parts.map(|AttentionPart { output, log_sum_exp }| AttentionPart::<B> {
                output: Self::inner(output),
                log_sum_exp: Self::inner(log_sum_exp),
            });
        let (output, logs) = B::merge_attention(first, second);
        (Self::from_inner(output), Self::from_inner(logs))
    }
}

impl<B: AttentionOps, C: CheckpointStrategy> AttentionInputs<Autodiff<B, C>> {
    fn inner(self) -> AttentionInputs<B> {
        let Self { queries, table, lengths, starts, is_packed, options } = self;
        let (queries, starts) =
            (untracked::<B, C>(ATTEND, "queries", queries), MaybeInt::new(starts.get()));
        AttentionInputs { queries, table, lengths, starts, is_packed, options }
    }
}
