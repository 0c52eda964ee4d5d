//! Input sets that together outgrow the cache.

use burn::tensor::{DType, Device, Tensor, TensorData};
use fused_ops_reference::inputs::Logits;
use std::cell::OnceCell;

const ROTATED_BYTES: usize = 128_000_000;
const MOST_SETS: usize = 32;
/// Sets take their rows in turn from this many.
const DISTINCT_ROWS: usize = 256;
/// The rows of a case that are compared with the reference.
const CHECKED_ROWS: usize = 4;

pub fn set_count(bytes: usize) -> usize {
    ROTATED_BYTES.div_ceil(bytes).min(MOST_SETS)
}

/// Rows of logits, made on first use.
pub struct LogitPool {
    pub shape: Logits,
    pub vocab: usize,
    rows: OnceCell<Tensor<2>>,
}

impl LogitPool {
    pub fn new(shape: Logits, vocab: usize) -> Self {
        Self { shape, vocab, rows: OnceCell::new() }
    }

    pub fn case(&self, op: &str, dtype: DType, rows: usize) -> String {
        let dtype = match dtype {
            DType::BF16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        };
        let shape = if self.shape == Logits::Peaked {
            String::new()
        } else {
            format!(" {:?}", self.shape).to_lowercase()
        };
        format!("{op} {dtype} {rows}x{}{shape}", self.vocab)
    }

    pub fn sets(&self, rows: usize, dtype: DType, device: &Device) -> Vec<Tensor<2>> {
        let pool = self.rows.get_or_init(|| {
            let values = (0..DISTINCT_ROWS as u64)
                .flat_map(|seed| self.shape.row(self.vocab, seed))
                .collect();
            Tensor::from_data(
                TensorData::new::<f32, _>(values, [DISTINCT_ROWS, self.vocab]),
                (device, DType::F32),
            )
        });
        let set = |set: usize| {
            let picks = (set * rows..).take(rows).map(|row| (row % DISTINCT_ROWS) as i32).collect();
            pool.clone()
                .select(0, Tensor::from_data(TensorData::new(picks, [rows]), device))
                .cast(dtype)
        };
        (0..set_count(rows * self.vocab * dtype.size())).map(set).collect()
    }
}

/// The rows to check, read back.
pub fn checked_rows(tensor: &Tensor<2>) -> Vec<Vec<f32>> {
    let [rows, width] = tensor.dims();
    let values: Vec<f32> =
        tensor.clone().narrow(0, 0, rows.min(CHECKED_ROWS)).into_data().iter().collect();
    values.chunks(width).map(<[f32]>::to_vec).collect()
}
