use super::{ExpertsOptions, Mix, Operands, Routing};
use crate::{
    ops::{activation::Activation, gemm::unwritten, linear::format_of, quantize::quantize_fp8},
    support::{error::Error, from_host::ints},
    tune::{Harness, Key, Problem, Scratch},
};
use burn::tensor::{DType, Device, Tensor};
use fused_ops_kernels::{
    common::blocks::BLOCK,
    gemm::{Format, GroupedPlan, GroupedShape},
};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// A harness has no more weights than this, since the model is on the device too. Choices of the other
/// experts are then out of range, so each of the rest has its usual rows.
const MOST_BYTES: usize = 1 << 30;
/// Calls rotate through these many routings, or a few tokens would find their experts in the L2 cache.
const ROUTINGS: usize = 8;

#[derive(Debug, Clone, Copy)]
pub struct ExpertsProblem {
    /// The experts, the width of a token, and the width of an expert's gate.
    pub sizes: [usize; 3],
    /// Of each token.
    pub choices: usize,
    /// Of the tokens.
    pub dtype: DType,
    pub is_fp8: bool,
    pub activation: Activation,
}

impl Problem for ExpertsProblem {
    type Plan = GroupedPlan;

    fn key(&self) -> Key {
        let op = if self.is_fp8 { "fp8_experts" } else { "experts" };
        Key::new(op, &[&self.sizes[..], &[self.choices]].concat(), self.dtype)
    }

    /// That of the first GEMM, which has two thirds of the work. Both take one plan, as they share tiles.
    fn shape(&self, tokens: usize) -> GroupedShape {
        let ([experts, hidden, inner], rows) = (self.sizes, tokens * self.choices);
        let format = if self.is_fp8 { Format::Fp8 } else { format_of(self.dtype) };
        GroupedShape { rows, weights: [experts, 2 * inner, hidden], format }
    }

    fn harness(&self, _: usize, device: &Device) -> Result<Harness, Error> {
        let (Self { sizes: [experts, hidden, inner], choices, .. }, scratch) =
            (*self, Scratch::new(self.dtype, device));
        let held =
            (MOST_BYTES / (3 * hidden * inner * self.shape(1).format.size())).clamp(1, experts);
        let problem = Self { sizes: [held, hidden, inner], ..*self };
        let operands: Box<dyn Fn(Tensor<2>) -> Operands<2> + Send> = if self.is_fp8 {
            let rows = |outputs: usize| held * outputs.next_multiple_of(BLOCK);
            let layers = [[2 * rows(inner), hidden], [rows(hidden), inner]]
                .map(|dims| unwritten(dims, &scratch));
            Box::new(move |input| Operands::Fp8(quantize_fp8(input), layers.clone()))
        } else {
            let weights =
                [[held, 2 * inner, hidden], [held, hidden, inner]].map(|dims| scratch.floats(dims));
            Box::new(move |input| Operands::Float(input, weights.clone()))
        };

        let mut known: Option<[Routing; ROUTINGS]> = None;
        Ok(Harness::on_scratch(scratch, hidden, move |input, plan, number| {
            let (dims @ [tokens, _], device) = (input.dims(), &input.device());
            // Made by the first call at each size, since a captured call cannot upload.
            known.take_if(|routings| routings[0].ids.dims()[0] != tokens);
            let routings = known.get_or_insert_with(|| {
                std::array::from_fn(|index| {
                    let rows = (index * tokens * choices..).take(tokens * choices);
                    let ids = rows.map(|row| (scattered(row) % experts) as i32).collect();
                    let weights = Tensor::empty([tokens, choices], (device, DType::F32));
                    Routing::new(ints(ids, [tokens, choices], device), weights)
                })
            });
            let mix = Mix {
                operands: operands(input),
                routing: routings[number % ROUTINGS].clone(),
                shared: None,
                problem,
            };
            mix.run(dims, ExpertsOptions::default().with_plan(plan), device)
        }))
    }
}

/// The same on every run, so that every plan meets one routing.
fn scattered(row: usize) -> usize {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(row) as usize
}
