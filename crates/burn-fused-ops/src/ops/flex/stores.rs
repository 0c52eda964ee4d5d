use super::rows::{FlexTensor, values};
use crate::{
    host::fp8,
    ops::{Placement, StoreLayout},
};
use burn::tensor::{DType, TensorData};

fn row_of(id: i32, layout: StoreLayout, placement: Placement) -> Option<usize> {
    let row =
        usize::try_from(id).ok()?.checked_mul(placement.mult)?.checked_add(placement.offset)?;
    (row < layout.rows).then_some(row)
}

pub fn scatter(
    mut stores: [FlexTensor; 2],
    written: [FlexTensor; 2],
    ids: &[i32],
    layout: StoreLayout,
    placement: Placement,
) -> [FlexTensor; 2] {
    for (index, (store, written)) in stores.iter_mut().zip(written).enumerate() {
        let bytes: Vec<u8> = match layout.fp8_scales {
            Some(scales) => values::<f32>(written)
                .into_iter()
                .map(|value| fp8::encode(value / scales[index]))
                .collect(),
            None => written.into_data().as_bytes().to_vec(),
        };
        let store: &mut [u8] = bytemuck::cast_slice_mut(store.storage_mut::<i32>());
        for (&id, bytes) in ids.iter().zip(bytes.chunks(bytes.len() / ids.len())) {
            if let Some(row) = row_of(id, layout, placement) {
                store[row * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
            }
        }
    }
    stores
}

pub fn gather(
    stores: [&FlexTensor; 2],
    ids: &[i32],
    layout: StoreLayout,
    shape: [usize; 3],
    dtype: DType,
) -> [FlexTensor; 2] {
    let row_bytes = layout.width * if layout.fp8_scales.is_some() { 1 } else { dtype.size() };
    [0, 1].map(|index| {
        let mut bytes = vec![0; ids.len() * row_bytes];
        for (&id, bytes) in ids.iter().zip(bytes.chunks_mut(row_bytes)) {
            if let Some(row) = row_of(id, layout, Placement::DIRECT) {
                bytes.copy_from_slice(&stores[index].bytes()[row * row_bytes..][..row_bytes]);
            }
        }
        FlexTensor::from_data(match layout.fp8_scales {
            Some(scales) => TensorData::new(
                bytes.into_iter().map(|code| fp8::decode(code) * scales[index]).collect(),
                shape,
            )
            .convert_dtype(dtype),
            None => TensorData::from_bytes_vec(bytes, shape, dtype),
        })
    })
}
