//! Host loops, with Flex's own matmul for each expert that has tokens.

use super::{ExpertsOps, Mixture, RoutingConfig};
use crate::{
    ops::{
        activation::FusedActivationOps,
        gemm::{Fp8Layer, products},
        linear::LinearOps,
        quantize::{Fp8Rows, QuantizeOps},
    },
    support::{
        arguments::MaybeFloat,
        check::as_matrix,
        flex::{FlexTensor, values},
    },
};
use burn::{
    backend::{Flex, TensorMetadata, ops::FloatTensorOps},
    tensor::{DType, FloatDType, Shape, TensorData},
};

impl ExpertsOps for Flex {
    fn route(
        logits: FlexTensor,
        bias: MaybeFloat<Self>,
        config: RoutingConfig,
    ) -> (FlexTensor, FlexTensor) {
        let [tokens, experts] = as_matrix(&logits.shape());
        let bias = bias.get().map_or(vec![0.0; experts], values::<f32>);
        let (ids, weights): (Vec<i32>, Vec<f32>) = values::<f32>(logits)
            .chunks(experts)
            .flat_map(|logits| choose(logits, &bias, config))
            .unzip();
        let shape = [tokens, config.top_k];
        (FlexTensor::from_data(TensorData::new(ids, shape)), matrix(weights, shape))
    }

    fn mix_experts(
        input: FlexTensor,
        gate_up: FlexTensor,
        down: FlexTensor,
        mixture: Mixture<Self>,
    ) -> FlexTensor {
        let ([_, hidden, inner], activation) = (mixture.sizes, mixture.activation);
        let (shape, dtype, input) = (input.shape(), input.dtype(), values::<f32>(input));
        let project = |rows: FlexTensor, weights: FlexTensor, dims: [usize; 2]| {
            let weights =
                Self::float_cast(Self::float_reshape(weights, dims.into()), rows.dtype().into());
            Self::fused_linear(rows, weights, MaybeFloat::None, Default::default())
        };
        mix(mixture, shape, dtype, |expert, tokens| {
            let rows = tokens.iter().flat_map(|token| &input[token * hidden..][..hidden]).copied();
            let rows = matrix(rows.collect(), [tokens.len(), hidden]);
            let both = project(rows, gate_up.narrow(0, expert, 1), [2 * inner, hidden]);
            let gated =
                Self::float_cast(Self::activate(both, MaybeFloat::None, activation), dtype.into());
            project(gated, down.narrow(0, expert, 1), [hidden, inner])
        })
    }

    fn mix_fp8_experts(
        input: Fp8Rows<Self>,
        gate_up: Fp8Layer<Self>,
        down: Fp8Layer<Self>,
        mixture: Mixture<Self>,
    ) -> FlexTensor {
        let ([experts, hidden, inner], activation) = (mixture.sizes, mixture.activation);
        mix(mixture, input.shape.clone(), input.dtype, |expert, tokens| {
            let rows_of = |part: usize, each: usize, count: usize| part * each..part * each + count;
            let half = gate_up.dims[0] / experts / 2;
            let outputs = Vec::from_iter(rows_of(2 * expert, half, inner).chain(rows_of(
                2 * expert + 1,
                half,
                inner,
            )));
            let both =
                matrix(products(&input, tokens, &gate_up, &outputs), [tokens.len(), 2 * inner]);
            let gated = Self::float_cast(
                Self::activate(both, MaybeFloat::None, activation),
                input.dtype.into(),
            );

            let outputs = Vec::from_iter(rows_of(expert, down.dims[0] / experts, hidden));
            let sums = products(
                &Self::quantize_rows(gated, false),
                &Vec::from_iter(0..tokens.len()),
                &down,
                &outputs,
            );
            Self::float_cast(matrix(sums, [tokens.len(), hidden]), input.dtype.into())
        })
    }
}

fn matrix(values: Vec<f32>, shape: [usize; 2]) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(values, shape))
}

/// `expert` takes an id and some tokens to their outputs.
fn mix(
    mixture: Mixture<Flex>,
    shape: Shape,
    dtype: DType,
    expert: impl Fn(usize, &[usize]) -> FlexTensor,
) -> FlexTensor {
    let ([tokens, choices], [experts, hidden, _]) =
        (as_matrix(&mixture.ids.shape()), mixture.sizes);
    let mut rows_of = vec![Vec::new(); experts];
    for (row, id) in values::<i32>(mixture.ids).into_iter().enumerate() {
        usize::try_from(id)
            .ok()
            .and_then(|id| rows_of.get_mut(id))
            .into_iter()
            .for_each(|rows| rows.push(row));
    }
    let mut outputs = vec![Vec::new(); tokens * choices];
    for (id, rows) in rows_of.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
        let own = values::<f32>(expert(id, &Vec::from_iter(rows.iter().map(|row| row / choices))));
        rows.iter()
            .zip(own.chunks(hidden))
            .for_each(|(&row, output)| outputs[row] = output.to_vec());
    }

    let mut sums = vec![0.0f32; tokens * hidden];
    for (row, (output, weight)) in outputs.iter().zip(values::<f32>(mixture.weights)).enumerate() {
        sums[row / choices * hidden..]
            .iter_mut()
            .zip(output)
            .for_each(|(sum, value)| *sum += weight * value);
    }
    let shared = mixture.shared.get().map_or(Vec::new(), values::<f32>);
    sums.iter_mut().zip(shared).for_each(|(sum, value)| *sum += value);
    Flex::float_cast(FlexTensor::from_data(TensorData::new(sums, shape)), FloatDType::from(dtype))
}

/// One token's ids and weights.
fn choose(logits: &[f32], bias: &[f32], config: RoutingConfig) -> Vec<(i32, f32)> {
    let scores = scores(logits, config.sigmoid);
    let biased: Vec<f32> = scores.iter().zip(bias).map(|(score, bias)| score + bias).collect();
    if biased.iter().any(|value| value.is_nan()) {
        return (0..config.top_k as i32).map(|id| (id, f32::NAN)).collect();
    }
    let best_first = |values: &[f32]| {
        let mut order = Vec::from_iter(0..values.len());
        order.sort_by(|&left, &right| values[right].total_cmp(&values[left]));
        order
    };
    let ([groups, kept], size) = (config.groups, logits.len() / config.groups[0]);
    let best_two =
        |group: &[f32]| best_first(group).into_iter().take(2).map(|place| group[place]).sum();
    let ranked = best_first(&biased.chunks(size).take(groups).map(best_two).collect::<Vec<f32>>());
    let mut ids = best_first(&biased);
    ids.retain(|id| ranked[..kept].contains(&(id / size)));
    ids.truncate(config.top_k);

    let total: f32 = ids.iter().map(|&id| scores[id]).sum();
    let divisor = if config.renormalize && total != 0.0 { total } else { 1.0 };
    ids.into_iter().map(|id| (id as i32, scores[id] / divisor * config.scale)).collect()
}

fn scores(logits: &[f32], sigmoid: bool) -> Vec<f32> {
    if sigmoid {
        return logits
            .iter()
            .map(|&logit| (1.0 + f64::from(-logit).exp()).recip() as f32)
            .collect();
    }
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weight = |&logit: &f32| {
        if logit == largest { 1.0 } else { (f64::from(logit) - f64::from(largest)).exp() }
    };
    let total: f64 = logits.iter().map(weight).sum();
    logits.iter().map(|logit| (weight(logit) / total) as f32).collect()
}
