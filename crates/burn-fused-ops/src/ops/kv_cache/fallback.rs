//! Host loops. Burn's own scatter cannot skip a slot, and has no FP8.

use super::{KvCacheOps, KvStores, KvWrite};
use crate::support::flex::{FlexTensor, values};
use burn::{
    backend::Flex,
    tensor::{DType, TensorData},
};
use cubecl::e4m3;

impl KvCacheOps for Flex {
    fn scatter_kv(mut stores: KvStores<Self>, write: KvWrite<Self>) -> KvStores<Self> {
        let (config, ids) = (stores.config, values::<i32>(write.ids));
        let slot = |id: i32| {
            let slot =
                usize::try_from(id).ok()?.checked_mul(write.mult)?.checked_add(write.offset)?;
            (slot < config.slots()).then_some(slot)
        };
        let pairs = [(&mut stores.keys, write.keys), (&mut stores.values, write.values)];
        let used = if config.latent_size.is_some() { 1 } else { 2 };
        for (index, (store, heads)) in pairs.into_iter().enumerate().take(used) {
            let bytes: Vec<u8> = match config.fp8_scales {
                Some(scales) => {
                    let encode = |value: f32| e4m3::from_f32(value / scales[index]).to_bits();
                    values(heads).into_iter().map(encode).collect()
                }
                None => heads.into_data().as_bytes().to_vec(),
            };
            let store: &mut [u8] = bytemuck::cast_slice_mut(store.storage_mut::<i32>());
            for (&id, row) in ids.iter().zip(bytes.chunks(bytes.len() / ids.len())) {
                if let Some(slot) = slot(id) {
                    store[slot * row.len()..][..row.len()].copy_from_slice(row);
                }
            }
        }
        stores
    }

    fn gather_kv(
        stores: KvStores<Self>,
        slots: FlexTensor,
    ) -> (KvStores<Self>, FlexTensor, FlexTensor) {
        let [keys, values] = stores.gather(&values(slots), stores.config.dtype);
        (stores, keys, values)
    }
}

impl KvStores<Flex> {
    /// The keys and the values in `slots`. An FP8 cache gives them in `widened`.
    pub(crate) fn gather(&self, slots: &[i32], widened: DType) -> [FlexTensor; 2] {
        let (config, shape) = (self.config, self.config.dense(slots.len()));
        let row_bytes = config.kv_heads * config.head_size * config.stored_dtype().size();
        [0, 1].map(|index| {
            let store = self.sources()[index];
            let mut bytes = vec![0; slots.len() * row_bytes];
            for (&slot, row) in slots.iter().zip(bytes.chunks_mut(row_bytes)) {
                if let Some(slot) = usize::try_from(slot).ok().filter(|&slot| slot < config.slots())
                {
                    row.copy_from_slice(&store.bytes()[slot * row_bytes..][..row_bytes]);
                }
            }
            let Some(scales) = config.fp8_scales else {
                return FlexTensor::from_data(TensorData::from_bytes_vec(
                    bytes,
                    shape,
                    config.dtype,
                ));
            };
            let decode = |code: u8| e4m3::from_bits(code).to_f32() * scales[index];
            let decoded = TensorData::new(bytes.into_iter().map(decode).collect(), shape);
            FlexTensor::from_data(decoded.convert_dtype(widened))
        })
    }
}
