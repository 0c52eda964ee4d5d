//! A mixture of experts, as the reference takes it.

use crate::tensors::format_of;
use burn::tensor::{DType, Tensor};
use burn_fused_ops::{Fp8Weights, RoutingConfig, quantize_fp8};
use fused_ops_reference::{
    Activation, Expected,
    experts::{Expert, Router},
    fp8,
    gemm::BLOCK,
};

/// The reference's name for a routing.
pub fn router_of(config: RoutingConfig) -> Router {
    let RoutingConfig { top_k, sigmoid, groups, renormalize, scale, .. } = config;
    Router { top_k, sigmoid, groups, renormalize, scale }
}

/// The values that an expert multiplies.
pub struct HostExpert {
    gate_up: Vec<Vec<f32>>,
    down: Vec<Vec<f32>>,
    dtype: DType,
    is_fp8: bool,
}

impl HostExpert {
    /// Number `id` of stacked weights, as it is or once it is quantised.
    pub fn read([gate_up, down]: &[Tensor<3>; 2], id: usize, is_fp8: bool) -> Self {
        let rows = |matrix: Tensor<2>| {
            let ([_, width], mut data) = (matrix.dims(), matrix.into_data());
            if is_fp8 {
                data = Fp8Weights::quantize(&data).expect("a matrix of floats").dequantize();
            }
            data.iter().collect::<Vec<f32>>().chunks(width).map(<[f32]>::to_vec).collect::<Vec<_>>()
        };
        let own = |stacked: &Tensor<3>| stacked.clone().narrow(0, id, 1).squeeze_dim::<2>(0);
        let both = own(gate_up).chunk(2, 0).into_iter().flat_map(rows).collect();
        Self { gate_up: both, down: rows(own(down)), dtype: down.dtype(), is_fp8 }
    }

    /// For one of the [`token_values`].
    pub fn forward(&self, token: &[f32], activation: Activation) -> Vec<Expected> {
        let (Self { gate_up, down, is_fp8, .. }, format) = (self, format_of(self.dtype));
        Expert { gate_up, down, activation, format, is_fp8: *is_fp8 }.forward(token)
    }
}

/// Each token as experts multiply it. In FP8 those are the device's own codes, which other tests check.
pub fn token_values(tokens: Tensor<2>, is_fp8: bool) -> Vec<Vec<f32>> {
    let [_, width] = tokens.dims();
    let values: Vec<f32> = if is_fp8 {
        let (codes, scales) = quantize_fp8(tokens).to_codes().expect("a device that works");
        let scale =
            |index: usize| scales[index / width * width.div_ceil(BLOCK) + index % width / BLOCK];
        codes
            .iter()
            .enumerate()
            .map(|(index, &code)| fp8::decode(code) as f32 * scale(index))
            .collect()
    } else {
        tokens.into_data().iter().collect()
    };
    values.chunks(width).map(<[f32]>::to_vec).collect()
}
