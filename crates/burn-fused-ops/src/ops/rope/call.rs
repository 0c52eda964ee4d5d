//! The checks that every way into RoPE shares.

use super::{HeadNorms, MaybeKvStores, PackedQkv, ROPE, Rope, RopeCache, RopeInputs, RopeOps};
use crate::{
    ops::{kv_cache::KvCache, rms_norm::rms_norm},
    support::{
        arguments::{MaybeFloat, to_i32},
        check::is_tracked,
        device::hardware,
    },
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Int, Tensor},
};
use std::cell::Cell;

thread_local! {
    static SHORTEST_TABLE: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Runs `calls`, and also returns the fewest positions of any RoPE table that they used.
pub fn shortest_table<T>(calls: impl FnOnce() -> T) -> (T, usize) {
    SHORTEST_TABLE.set(usize::MAX);
    (calls(), SHORTEST_TABLE.get())
}

pub(super) struct Call<'a, const D: usize> {
    rope: &'a Rope,
    /// Or the whole projection.
    queries: Tensor<D>,
    keys: Option<Tensor<D>>,
    values: Option<Tensor<D>>,
    packed: Option<&'a PackedQkv>,
    positions: Tensor<1, Int>,
    /// Of the keys: tokens, heads and head size.
    shape: [usize; 3],
}

impl<'a, const D: usize> Call<'a, D> {
    #[track_caller]
    pub fn separate(rope: &'a Rope, queries: Tensor<D>, positions: Tensor<1, Int>) -> Self {
        let shape = ROPE.heads("queries", &queries);
        ROPE.expect(shape[1] > 0, format_args!("some query heads"), 0);
        Self { rope, queries, keys: None, values: None, packed: None, positions, shape }
    }

    #[track_caller]
    pub fn with_keys(self, keys: Tensor<D>, values: Option<Tensor<D>>) -> Self {
        let mut dims = self.queries.dims();
        dims[D - 2] = keys.dims()[D - 2].max(1);
        ROPE.like("keys", &keys, &self.queries, dims);
        if let Some(values) = &values {
            ROPE.like("values", values, &self.queries, dims);
        }
        Self { shape: ROPE.heads("keys", &keys), keys: Some(keys), values, ..self }
    }

    #[track_caller]
    pub fn packed(
        rope: &'a Rope,
        qkv: Tensor<D>,
        packed: &'a PackedQkv,
        positions: Tensor<1, Int>,
    ) -> Self {
        let [tokens, width] = ROPE.rows("a projection", &qkv);
        let PackedQkv { query_heads, kv_heads, .. } = *packed;
        ROPE.expect(
            query_heads > 0 && kv_heads > 0,
            format_args!("some heads of each kind"),
            [query_heads, kv_heads],
        );
        let heads = query_heads + 2 * kv_heads;
        ROPE.expect(
            width.is_multiple_of(heads),
            format_args!("a projection that splits into {heads} heads"),
            width,
        );
        if let Some((weights, options)) = &packed.norms {
            for weight in weights {
                options.check(ROPE, weight, width / heads, &qkv.device());
                ROPE.like("a key weight", weight, &weights[0], weight.dims());
            }
        }
        Self {
            rope,
            queries: qkv,
            keys: None,
            values: None,
            packed: Some(packed),
            positions,
            shape: [tokens, kv_heads, width / heads],
        }
    }

    #[track_caller]
    pub fn run_pair(self, cache: Option<(&mut KvCache, Tensor<1, Int>)>) -> (Tensor<D>, Tensor<D>) {
        let (queries, keys) = self.run(cache);
        (queries, keys.expect("keys that go in come out"))
    }

    #[track_caller]
    pub fn run(
        self,
        cache: Option<(&mut KvCache, Tensor<1, Int>)>,
    ) -> (Tensor<D>, Option<Tensor<D>>) {
        self.check(cache.as_ref().map(|(cache, slots)| (&**cache, slots)));
        if self.shape[0] > 0
            && self.is_tracked()
            && (self.keys.is_some() || self.norm_weights().next().is_some())
        {
            return self.run_in_steps();
        }
        let Self { rope, queries, keys, values, packed, positions, shape: [tokens, ..] } = self;
        if tokens == 0 {
            return (queries, keys);
        }
        let (mut cache, slots) = cache.unzip();
        let norms = packed.and_then(|packed| packed.norms.clone());
        let rotated = Dispatch::rope(RopeInputs {
            queries: queries.into_dispatch(),
            keys: MaybeFloat::of(keys),
            values: MaybeFloat::of(values),
            table: rope.table().into_dispatch(),
            positions: to_i32(positions).into_dispatch(),
            norms: norms.map_or(HeadNorms::None, |([query, key], options)| {
                HeadNorms::Some(query.into_dispatch(), key.into_dispatch(), options)
            }),
            cache: cache
                .as_mut()
                .zip(slots.map(to_i32))
                .map_or(RopeCache::None, |(cache, slots)| {
                    RopeCache::Some(cache.stores.lend(), slots.into_dispatch())
                }),
            interleaved: rope.interleaved,
            inverse: false,
            packed_heads: packed.map(|packed| [packed.query_heads, packed.kv_heads]),
        });
        if let (Some(cache), MaybeKvStores::Some(stores)) = (cache, rotated.stores) {
            cache.stores.restore(stores);
        }
        (Tensor::from_dispatch(rotated.queries), rotated.keys.get().map(Tensor::from_dispatch))
    }

    fn norm_weights(&self) -> impl Iterator<Item = &Tensor<1>> {
        self.packed.iter().flat_map(|packed| &packed.norms).flat_map(|(weights, _)| weights)
    }

    fn is_tracked(&self) -> bool {
        let mut heads = [&self.queries].into_iter().chain(&self.keys).chain(&self.values);
        heads.any(is_tracked) || self.norm_weights().any(is_tracked)
    }

    /// For autodiff, whose ops have one result each.
    #[track_caller]
    fn run_in_steps(self) -> (Tensor<D>, Option<Tensor<D>>) {
        let Self { rope, queries, keys, packed, positions, shape: [tokens, _, size], .. } = self;
        let Some(PackedQkv { query_heads, kv_heads, norms: Some((weights, options)) }) =
            packed.cloned()
        else {
            let rotate = |heads: Tensor<D>| rope.forward_queries(heads, positions.clone());
            return (rotate(queries), keys.map(rotate));
        };
        let (dims, counts) = (queries.dims(), vec![query_heads, kv_heads, kv_heads]);
        let heads = queries.reshape([tokens, query_heads + 2 * kv_heads, size]);
        let mut parts = heads.split_with_sizes(counts, 1);
        for (part, weight) in parts.iter_mut().zip(weights) {
            *part =
                rope.forward_queries(rms_norm(part.clone(), weight, options), positions.clone());
        }
        (Tensor::cat(parts, 1).reshape(dims), None)
    }

    /// Also notes the table's length.
    #[track_caller]
    pub fn check(&self, cache: Option<(&KvCache, &Tensor<1, Int>)>) {
        let (device, [tokens, _, head_size]) = (self.queries.device(), self.shape);
        let table = &self.rope.table;
        let [positions, rotary] = table.dims();
        SHORTEST_TABLE.set(SHORTEST_TABLE.get().min(positions));
        ROPE.expect(table.dtype() == DType::F32, format_args!("a table in f32"), table.dtype());
        ROPE.expect(
            rotary <= head_size,
            format_args!("a head size of at least the table's {rotary}"),
            head_size,
        );
        ROPE.same_device("the table", table.device(), &device);
        ROPE.per_token("position", &self.positions, tokens, &device);
        ROPE.refuse_tracked("table", table);
        for heads in [&self.queries].into_iter().chain(&self.keys).chain(&self.values) {
            ROPE.buffer(heads.shape().num_elements(), heads.dtype(), &device);
        }
        let all_heads = [&self.queries].into_iter().chain(&self.keys).chain(&self.values);
        if let Some(hardware) = hardware(&device) {
            // One launch indexes them all.
            let elements = all_heads.map(|heads| heads.shape().num_elements()).sum();
            ROPE.accept(hardware.addresses(elements));
        }
        if let Some((cache, slots)) = cache {
            ROPE.untracked("cached heads", self.is_tracked());
            cache.refuse_latent(ROPE);
            cache.check_heads(ROPE, self.shape, self.queries.dtype(), &device);
            ROPE.per_token("slot", slots, tokens, &device);
        }
    }
}
