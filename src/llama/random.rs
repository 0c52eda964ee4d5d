//! Weights for the tests and the benchmark.

use super::{Linear, Weights};
use anyhow::Result;
use burn::tensor::{DType, Device, Distribution, Tensor, TensorData};
use burn_fused_ops::{Fp8Weights, nn::Fp8Linear};
use fused_ops_reference::inputs::noise;
use std::{
    cell::RefCell,
    collections::{HashMap, hash_map::Entry},
};

/// A prime, so that the rows which repeat these values differ.
const DISTINCT_VALUES: usize = 1_000_003;

/// Matrices that keep the size of their input, and norms of ones.
pub struct RandomWeights<'a> {
    device: &'a Device,
    dtype: DType,
    /// Quantising is slow, so layers of one shape hold copies of the same values.
    fp8: Option<RefCell<HashMap<[usize; 2], Fp8Weights>>>,
}

impl<'a> RandomWeights<'a> {
    /// With `fp8` the layers' projections are FP8, and the head is not.
    pub fn new(dtype: DType, fp8: bool, device: &'a Device) -> Self {
        Self { device, dtype, fp8: fp8.then(RefCell::default) }
    }
}

fn deviation(inputs: usize) -> f32 {
    (inputs as f32).sqrt().recip()
}

impl Weights for RandomWeights<'_> {
    fn tensor<const D: usize>(&self, _: &str, shape: [usize; D]) -> Result<Tensor<D>> {
        let (normal, place) =
            (Distribution::Normal(0.0, deviation(shape[D - 1]).into()), (self.device, self.dtype));
        Ok(if D == 1 { Tensor::ones(shape, place) } else { Tensor::random(shape, normal, place) })
    }

    fn projections(&self, parts: &[(String, usize)], inputs: usize) -> Result<Linear> {
        let shape @ [outputs, _] = [parts.iter().map(|(_, outputs)| outputs).sum(), inputs];
        let Some(known) = &self.fp8 else { return self.head(shape) };
        let mut known = known.borrow_mut();
        let weights = match known.entry(shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let values = noise(DISTINCT_VALUES.min(outputs * inputs), deviation(inputs), 0);
                let values = values.into_iter().cycle().take(outputs * inputs).collect();
                place.insert(Fp8Weights::quantize(&TensorData::new::<f32, _>(values, shape))?)
            }
        };
        Ok(Linear::Fp8(Fp8Linear::new(std::slice::from_ref(weights), self.device)?))
    }

    fn head(&self, shape: [usize; 2]) -> Result<Linear> {
        self.tensor("", shape).map(Linear::Float)
    }
}
