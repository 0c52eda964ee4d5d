//! What a tuned plan is kept under: all of a call's shape but its rows.

use super::{Choice, Plan};
use burn::tensor::DType;
use fused_ops_kernels::{
    Hardware, attention::AttentionPlan, gemm::GemmPlan, norm::NormPlan, selection::SelectionPlan,
    softmax::SoftmaxPlan,
};
use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Softmax,
    /// The mask, and a sampler that truncates.
    Selection,
    /// A sampler that does not.
    Draw,
    Norm,
    Gemm,
    Attention,
    /// Over an FP8 cache.
    Fp8Attention,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub kind: Kind,
    /// Those that the op has, then zeros.
    pub widths: [usize; 3],
    pub dtype: DType,
}

impl Key {
    pub fn new(kind: Kind, widths: &[usize], dtype: DType) -> Self {
        let widths = std::array::from_fn(|axis| widths.get(axis).copied().unwrap_or(0));
        Self { kind, widths, dtype }
    }

    /// The op and its widths, as the cache file has them.
    pub fn stored(&self) -> (&'static str, &[usize]) {
        let (op, widths) = match self.kind {
            Kind::Softmax => ("softmax", 1),
            Kind::Selection => ("selection", 1),
            Kind::Draw => ("draw", 1),
            Kind::Norm => ("rms_norm", 1),
            Kind::Gemm => ("fp8_gemm", 2),
            Kind::Attention => ("attention", 3),
            Kind::Fp8Attention => ("fp8_attention", 3),
        };
        (op, &self.widths[..widths])
    }

    /// Best guess first.
    pub fn legal(&self, hardware: &Hardware, rows: usize) -> Vec<Plan> {
        let [width, inputs, _] = self.widths;
        match self.kind {
            Kind::Softmax => plans(SoftmaxPlan::legal(hardware, [rows, width]), Choice::Softmax),
            Kind::Selection => {
                plans(SelectionPlan::legal(hardware, [rows, width]), Choice::Selection)
            }
            Kind::Draw => {
                let mut legal = SelectionPlan::legal(hardware, [rows, width]);
                // Nothing else in a plan reaches a sampler that searches no row.
                let mut seen = std::collections::HashSet::new();
                legal.retain(|plan| seen.insert(plan.cube_dim()));
                plans(legal, Choice::Selection)
            }
            Kind::Attention | Kind::Fp8Attention => {
                plans(AttentionPlan::legal(hardware), Choice::Attention)
            }
            Kind::Norm => plans(NormPlan::legal(hardware, [rows, width]), Choice::Norm),
            Kind::Gemm => plans(GemmPlan::legal(hardware, [rows, width, inputs]), Choice::Gemm),
        }
    }

    /// The legal plans that are worth compiling to time them, best guess first. For most ops they
    /// are those whose kernels the guess for one of the first `buckets` would need anyway.
    pub fn promising(&self, hardware: &Hardware, rows: usize, buckets: usize) -> Vec<Plan> {
        let [width, inputs, _] = self.widths;
        if self.kind == Kind::Gemm {
            return plans(GemmPlan::promising(hardware, [rows, width, inputs]), Choice::Gemm);
        }
        let guesses: Vec<Plan> =
            (0..buckets).map(|bucket| self.legal(hardware, 1 << bucket)[0]).collect();
        let shares_kernels = |plan: &Plan, guess: &Plan| match (plan.0, guess.0) {
            (Choice::Softmax(plan), Choice::Softmax(guess)) => plan.shares_kernels(guess),
            (Choice::Selection(plan), Choice::Selection(guess)) => plan.shares_kernels(guess),
            (Choice::Attention(plan), Choice::Attention(guess)) => plan.shares_kernels(guess),
            // A norm has few plans, and small kernels.
            _ => true,
        };
        let mut plans = self.legal(hardware, rows);
        plans.retain(|plan| guesses.iter().any(|guess| shares_kernels(plan, guess)));
        plans
    }
}

fn plans<P>(plans: Vec<P>, choice: fn(P) -> Choice) -> Vec<Plan> {
    plans.into_iter().map(choice).map(Plan).collect()
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (op, widths) = self.stored();
        let widths: Vec<String> = widths.iter().map(usize::to_string).collect();
        write!(f, "{op} {} {}", widths.join("x"), self.dtype.name())
    }
}
