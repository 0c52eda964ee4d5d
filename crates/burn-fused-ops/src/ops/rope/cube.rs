use super::{
    HeadNorms, LatentInputs, MaybeKvStores, ROPE, RopeCache, RopeInputs, RopeOps, Rotated,
};
use crate::{
    ops::kv_cache::{KvStores, written_slots},
    support::{
        arguments::MaybeFloat,
        view::{View, per_row},
    },
};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::rope::{self as kernels, InOut};

impl RopeOps for CubeBackend {
    fn rope(inputs: RopeInputs<Self>) -> Rotated<Self> {
        let client = inputs.queries.client.clone();
        let (cache, stores) = match inputs.cache {
            RopeCache::None => (None, MaybeKvStores::None),
            RopeCache::Some(stores, slots) => {
                (Some(written_slots(&stores, slots, [1, 0])), MaybeKvStores::Some(stores))
            }
        };
        let operands = match inputs.packed_heads {
            Some(heads) => Operands::packed(inputs.queries, heads, cache.is_some()),
            None => Operands::separate(inputs.queries, inputs.keys.get(), inputs.values.get()),
        };
        let launch = kernels::Rope {
            queries: operands.queries,
            keys: operands.keys,
            values: operands.values,
            table: View::heads(inputs.table).arg,
            interleaved: inputs.interleaved,
            inverse: inputs.inverse,
            positions: per_row(inputs.positions),
            norms: match inputs.norms {
                HeadNorms::None => None,
                HeadNorms::Some(query, key, options) => Some(kernels::HeadNorms {
                    weights: [query, key].map(|weight| View::heads(weight).arg),
                    rms: options.rms(),
                }),
            },
            cache,
        };
        ROPE.accept(launch.launch(&client));
        Rotated {
            queries: operands.rotated_queries,
            keys: MaybeFloat::new(operands.rotated_keys),
            stores,
        }
    }

    fn rope_latent(
        stores: KvStores<Self>,
        inputs: LatentInputs<Self>,
    ) -> (KvStores<Self>, CubeTensor, CubeTensor) {
        let ((rotated_queries, queries), (rotated_keys, keys)) =
            (rotated(inputs.queries), rotated(inputs.keys));
        let launch = kernels::LatentRope {
            queries,
            keys,
            latents: View::heads(inputs.latents).arg,
            table: View::heads(inputs.table).arg,
            interleaved: inputs.interleaved,
            positions: per_row(inputs.positions),
            cache: written_slots(&stores, inputs.slots, [1, 0]),
        };
        ROPE.accept(launch.launch(&stores.keys.client));
        (stores, rotated_queries, rotated_keys)
    }
}

/// The tensor that will hold the rotation of `tensor`, and the two as a launch takes them.
fn rotated(tensor: CubeTensor) -> (CubeTensor, InOut) {
    let input = View::heads(tensor);
    let output = input.successor();
    (output.tensor, InOut { input: input.arg, output: Some(output.arg) })
}

/// What the launch reads and writes, and the tensors that will hold its results.
struct Operands {
    queries: InOut,
    keys: Option<InOut>,
    values: Option<InOut>,
    rotated_queries: CubeTensor,
    rotated_keys: Option<CubeTensor>,
}

impl Operands {
    fn separate(queries: CubeTensor, keys: Option<CubeTensor>, values: Option<CubeTensor>) -> Self {
        let ((rotated_queries, queries), (rotated_keys, keys)) =
            (rotated(queries), keys.map(rotated).unzip());
        let values = values.map(|values| InOut { input: View::heads(values).arg, output: None });
        Self { queries, keys, values, rotated_queries, rotated_keys }
    }

    fn packed(qkv: CubeTensor, [query_heads, kv_heads]: [usize; 2], caches: bool) -> Self {
        let input = View::split(qkv, query_heads + 2 * kv_heads);
        let (output, moves) = (input.successor(), !input.is_owned);
        let heads = |first: usize, count: usize, writes: bool| InOut {
            input: input.arg.select(first, count),
            output: writes.then(|| output.arg.select(first, count)),
        };
        Self {
            queries: heads(0, query_heads, true),
            keys: Some(heads(query_heads, kv_heads, true)),
            values: (moves || caches).then(|| heads(query_heads + kv_heads, kv_heads, moves)),
            rotated_queries: output.tensor,
            rotated_keys: None,
        }
    }
}
