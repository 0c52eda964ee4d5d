//! One token's routing, and its pass through a mixture of experts.

use crate::{
    activation::Activation,
    bounds::{EPSILON, Expected, Format},
    gemm::BLOCK,
};

/// NVIDIA's FP8 instructions cut each of a block's addends to 14 bits of the largest.
const FP8_SUM_ERROR: f64 = 1.0 / 8192.0;

/// How experts are chosen.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "named as in the contract")]
pub struct Router {
    pub top_k: usize,
    pub sigmoid: bool,
    /// How many there are, and how many are kept.
    pub groups: [usize; 2],
    pub renormalize: bool,
    pub scale: f32,
}

/// A token's experts, best first.
#[derive(Debug, Clone)]
pub struct Choice {
    /// Their ids.
    pub ids: Vec<usize>,
    /// Their weights.
    pub weights: Vec<Expected>,
    /// Whether f32 may order two of them, or two groups, the other way.
    pub is_close: bool,
}

impl Router {
    /// For finite logits.
    pub fn choose(&self, logits: &[f32], bias: &[f32]) -> Choice {
        let largest = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
        let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum();
        let score = |&logit: &f32| {
            let logit = f64::from(logit);
            let value = if self.sigmoid {
                1.0 / (1.0 + (-logit).exp())
            } else {
                (logit - largest).exp() / total
            };
            Expected { value, slack: crate::bounds::probability(value, Format::F32) }
        };
        let scores: Vec<Expected> = logits.iter().map(score).collect();
        let biased =
            scores.iter().zip(bias).map(|(&score, &bias)| add(score, Expected::exactly(bias)));
        let biased: Vec<(usize, Expected)> = biased.enumerate().collect();

        let ([groups, kept], size) = (self.groups, logits.len() / self.groups[0]);
        let best_two = |group: &[(usize, Expected)]| {
            best(group.to_vec(), 2)
                .0
                .into_iter()
                .map(|id| biased[id].1)
                .reduce(add)
                .expect("an expert")
        };
        let (ranked, of_groups) =
            best(biased.chunks(size).map(best_two).enumerate().collect(), kept);
        let open = biased.iter().filter(|(id, _)| ranked.contains(&(id / size)));
        let (ids, of_experts) = best(open.copied().collect(), self.top_k);

        let sum = ids.iter().map(|&id| scores[id]).reduce(add).filter(|_| self.renormalize);
        let divisor = sum.unwrap_or(Expected::exactly(1.0));
        let weight = |&id: &usize| {
            let value = scores[id].value / divisor.value * f64::from(self.scale);
            let relative = scores[id].slack / scores[id].value + divisor.slack / divisor.value;
            Expected { value, slack: value.abs() * (relative + 4.0 * EPSILON) }
        };
        Choice {
            weights: ids.iter().map(weight).collect(),
            ids,
            is_close: of_experts || of_groups && kept < groups,
        }
    }
}

fn add(left: Expected, right: Expected) -> Expected {
    let value = left.value + right.value;
    Expected { value, slack: left.slack + right.slack + value.abs() * EPSILON }
}

/// The ids of the `count` highest, and whether two that decide that are close but not equal.
fn best(mut values: Vec<(usize, Expected)>, count: usize) -> (Vec<usize>, bool) {
    values.sort_by(|(_, left), (_, right)| right.value.total_cmp(&left.value));
    let is_close = values.array_windows().take(count).any(|[(_, high), (_, low)]| {
        high.value != low.value && high.value - low.value <= high.slack + low.slack
    });
    (values.into_iter().take(count).map(|(id, _)| id).collect(), is_close)
}

/// A gated MLP, whose gate and output are each rounded to `format`.
#[derive(Debug, Clone, Copy)]
pub struct Expert<'a> {
    /// The rows of the gate, and then those of the up projection.
    pub gate_up: &'a [Vec<f32>],
    /// The rows of the down projection.
    pub down: &'a [Vec<f32>],
    /// The gate.
    pub activation: Activation,
    /// The model's dtype.
    pub format: Format,
    /// Whether the input and the weights are values of FP8, and the gate is then quantised too.
    pub is_fp8: bool,
}

impl Expert<'_> {
    /// Each error is carried through the steps after it.
    pub fn forward(&self, input: &[f32]) -> Vec<Expected> {
        let input: Vec<Expected> = input.iter().copied().map(Expected::exactly).collect();
        let both = self.project(&input, self.gate_up);
        let (gates, ups) = both.split_at(both.len() / 2);
        let gate = |(&gate, &up)| self.rounded(self.activation.gated(gate, up));
        let mut gated: Vec<Expected> = gates.iter().zip(ups).map(gate).collect();
        for block in gated.chunks_mut(BLOCK).filter(|_| self.is_fp8) {
            let size = |own: &Expected| own.value.abs() + own.slack;
            let scale = block.iter().map(size).fold(0.0, f64::max) / 448.0;
            block.iter_mut().for_each(|own| {
                own.slack += (size(own) / 16.0).max(scale / 1024.0) * (1.0 + 8.0 * EPSILON)
            });
        }
        self.project(&gated, self.down).into_iter().map(|output| self.rounded(output)).collect()
    }

    /// With the bound of [`linear`](crate::linear), and in FP8 that of the coarsest instruction.
    fn project(&self, input: &[Expected], rows: &[Vec<f32>]) -> Vec<Expected> {
        let inputs = input.len() as f64;
        let relative = (inputs / 8.0 + 40.0) * EPSILON
            + if self.is_fp8 { (inputs.min(BLOCK as f64) + 8.0) * FP8_SUM_ERROR } else { 0.0 };
        let output = |row: &Vec<f32>| {
            let terms = input.iter().zip(row.iter().copied().map(f64::from));
            let slack = |(own, weight): (&Expected, f64)| {
                weight.abs() * (own.slack + (own.value.abs() + own.slack) * relative)
            };
            Expected {
                value: terms.clone().map(|(own, weight)| own.value * weight).sum(),
                slack: terms.map(slack).sum::<f64>() + inputs * f64::from(f32::MIN_POSITIVE),
            }
        };
        rows.iter().map(output).collect()
    }

    fn rounded(&self, Expected { value, slack }: Expected) -> Expected {
        Expected { value, slack: slack + self.format.rounding(value.abs() + slack) }
    }
}

/// The weighted sum of some experts' outputs, each of `width`.
pub fn mix(outputs: &[(f32, Vec<Expected>)], width: usize) -> Vec<Expected> {
    let column = |column: usize| {
        let term = |(weight, output): &(f32, Vec<Expected>)| {
            let (weight, Expected { value, slack }) = (f64::from(*weight), output[column]);
            Expected {
                value: weight * value,
                slack: weight.abs() * (slack + value.abs() * EPSILON),
            }
        };
        outputs.iter().map(term).fold(Expected::exactly(0.0), add)
    };
    (0..width).map(column).collect()
}
