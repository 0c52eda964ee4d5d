//! What the device allows, timed by the same method as the ops.

use crate::{
    inputs::sets_of,
    recorder::{Case, Recorder},
    timing::graph_time,
};
use anyhow::Result;
use burn::tensor::{DType, Distribution, Tensor};

pub fn run(recorder: &mut Recorder) -> Result<()> {
    let device = &recorder.device.clone();
    for (name, len) in [("empty launch", 1), ("copy 1 GB", 250_000_000)] {
        if recorder.wants(name) {
            let random = || Tensor::<1>::random([len], Distribution::Default, (device, DType::F32));
            let sets = sets_of(len * 4, random);
            recorder.record(&Case::new(name.into(), graph_time(device, &sets, copy)?, len * 8))?;
        }
    }
    Ok(())
}

/// A launch that copies `tensor`. The flush keeps Fusion from merging it with its neighbours.
pub fn copy<const D: usize>(tensor: &Tensor<D>) -> Tensor<D> {
    let copy = tensor.clone() + 0.0;
    copy.device().flush().expect("the copy launches");
    copy
}
