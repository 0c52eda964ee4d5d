use super::{KvCacheOps, KvStores, KvWrite, cache::CACHE};
use crate::support::{
    rehearsal,
    view::{View, packed, per_row},
};
use burn::backend::TensorMetadata;
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::kv_cache::{Slots, Store, gather, scatter};

impl KvCacheOps for CubeBackend {
    fn scatter_kv(stores: KvStores<Self>, write: KvWrite<Self>) -> KvStores<Self> {
        let slots = written_slots(&stores, write.ids, [write.mult, write.offset]);
        let [keys, values] = [write.keys, write.values].map(View::heads);
        CACHE.accept(scatter(&stores.keys.client, [&keys.arg, &values.arg], &slots));
        stores
    }

    fn gather_kv(
        stores: KvStores<Self>,
        slots: CubeTensor,
    ) -> (KvStores<Self>, CubeTensor, CubeTensor) {
        let (shape, dtype) = (stores.config.dense(slots.shape()[0]), stores.config.dtype);
        let slots =
            Slots { stores: kernel_stores(&stores), ids: per_row(slots), mult: 1, offset: 0 };
        let [keys, values] = [(); 2].map(|()| View::heads(packed(&stores.keys, shape, dtype)));
        CACHE.accept(gather(&stores.keys.client, [&keys.arg, &values.arg], &slots));
        (stores, keys.tensor, values.tensor)
    }
}

/// The keys' store, and the values'.
pub fn kernel_stores(stores: &KvStores<CubeBackend>) -> [Store; 2] {
    let config = stores.config;
    [0, 1].map(|index| Store {
        handle: stores.sources()[index].handle.clone(),
        rows: config.slots(),
        width: config.kv_heads * config.head_size,
        fp8_scale: config.fp8_scales.map(|scales| scales[index]),
    })
}

/// Where a launch writes each token. In a rehearsal every slot is past the end, so the same kernel
/// writes nothing.
pub fn written_slots(
    stores: &KvStores<CubeBackend>,
    ids: CubeTensor,
    [mult, offset]: [usize; 2],
) -> Slots {
    let offset = if rehearsal::is_open(&stores.keys.client) { usize::MAX } else { offset };
    Slots { stores: kernel_stores(stores), ids: per_row(ids), mult, offset }
}
