//! Seeded choices of shape, dtype, layout, plan and special values.

use crate::{layers::rounded, support::*};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_fused_ops::Plan;
use fused_ops_reference::inputs::noise;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

/// Each draw compiles kernels of its own, which is what limits them.
const DRAWS: u64 = 6;
/// Around a view. It would change any result that read it.
const PADDING: f32 = 30_000.0;

pub struct Draw<'a> {
    pub rng: StdRng,
    pub dtype: DType,
    pub device: &'a Device,
    pub seed: u64,
}

/// Takes each dtype in turn. `FUSED_OPS_DRAWS` asks for more draws.
pub fn for_each_draw(device: &Device, test: impl Fn(&mut Draw)) {
    let count = std::env::var("FUSED_OPS_DRAWS").map_or(DRAWS, |count| count.parse().unwrap());
    let dtypes = DTYPES.into_iter().filter(|&dtype| device.supports_dtype(dtype));
    for (seed, dtype) in (0..count).zip(dtypes.cycle()) {
        test(&mut Draw { rng: StdRng::seed_from_u64(seed), dtype, device, seed });
    }
}

impl Draw<'_> {
    /// From 1 to `most`, with every magnitude as likely, and often whole vectors.
    pub fn size(&mut self, most: usize) -> usize {
        let size = (most as f64 + 1.0).powf(self.rng.random()) as usize;
        if size > 8 && self.rng.random() { size / 8 * 8 } else { size }
    }

    pub fn shape(&mut self, widest: usize) -> [usize; 3] {
        [self.size(5), self.size(9), self.size(widest)]
    }

    pub fn plan(&mut self, plans: Vec<Plan>) -> Plan {
        *plans.choose(&mut self.rng).unwrap()
    }

    /// Noise, with a special value in every third row or so.
    pub fn values(&mut self, shape: [usize; 3]) -> Vec<Vec<f32>> {
        let row = |_| {
            let mut row = noise(shape[2], 2.0, self.rng.random());
            if self.rng.random_ratio(1, 3) {
                let special = [0.0, -0.0, 1e-4, 60.0, INF, -INF, NAN].choose(&mut self.rng);
                row[self.rng.random_range(0..shape[2])] = *special.unwrap();
            }
            rounded(row, self.dtype)
        };
        (0..shape[0] * shape[1]).map(row).collect()
    }

    /// `rows` as a view of a buffer that may be larger, and may have two axes swapped.
    pub fn view(&mut self, rows: &[Vec<f32>], shape: [usize; 3]) -> Tensor<3> {
        let [left, right] = *[[0, 0], [0, 0], [0, 1], [1, 2]].choose(&mut self.rng).unwrap();
        let (axis, before) =
            (self.rng.random_range(0..3), *[0, 0, 1, 128].choose(&mut self.rng).unwrap());
        let mut stored = shape;
        stored[axis] += before + self.rng.random_range(0..2) * 3;
        stored.swap(left, right);

        let mut buffer = vec![PADDING; stored.iter().product()];
        for (row, values) in rows.iter().enumerate() {
            for (column, &value) in values.iter().enumerate() {
                let mut place = [row / shape[1], row % shape[1], column];
                place[axis] += before;
                place.swap(left, right);
                buffer[(place[0] * stored[1] + place[1]) * stored[2] + place[2]] = value;
            }
        }
        let buffer = TensorData::new(buffer, stored).convert_dtype(self.dtype);
        let buffer = Tensor::<3>::from_data(buffer, (self.device, self.dtype));
        buffer.swap_dims(left, right).narrow(axis, before, shape[axis])
    }

    /// [`values`](Self::values), and a view of them.
    pub fn tensor(&mut self, shape: [usize; 3]) -> (Vec<Vec<f32>>, Tensor<3>) {
        let rows = self.values(shape);
        let view = self.view(&rows, shape);
        (rows, view)
    }

    pub fn context(&self) -> String {
        format!("draw {} in {:?}", self.seed, self.dtype)
    }
}
