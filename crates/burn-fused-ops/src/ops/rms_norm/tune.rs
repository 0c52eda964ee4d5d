use super::{NormOptions, add_rms_norm, rms_norm};
use crate::{
    support::error::{Error, within},
    tune::{Extent, Harness, Key, MAX_WIDTH, OpCalls, Plan, Problem, Scratch, Step, Workload},
};
use burn::tensor::{DType, Device};
use fused_ops_kernels::rms_norm::NormPlan;

impl Plan {
    /// The plans worth timing for an RMS norm of `[rows, width]`, best guess first.
    pub fn for_norm(shape: [usize; 2], device: &Device) -> Vec<Self> {
        Self::legal::<NormPlan>(shape, device)
    }
}

#[derive(Clone, Copy)]
pub struct NormProblem {
    width: usize,
    dtype: DType,
    weight_dtype: DType,
    options: NormOptions,
}

impl NormProblem {
    pub fn new(width: usize, [dtype, weight_dtype]: [DType; 2], options: NormOptions) -> Self {
        Self { width, dtype, weight_dtype, options }
    }
}

impl Problem for NormProblem {
    type Plan = NormPlan;

    fn key(&self) -> Key {
        Key::new("rms_norm", &[self.width], self.dtype)
    }

    fn shape(&self, rows: usize) -> [usize; 2] {
        [rows, self.width]
    }

    fn harness(&self, _: usize, device: &Device) -> Result<Harness, Error> {
        let Self { width, dtype, weight_dtype, options } = *self;
        let weight = Scratch::new(weight_dtype, device).floats([width]);
        let scratch = Scratch::new(dtype, device);
        // Nearly all of a model's norms have a residual, and their time depends more on the plan.
        Ok(Harness::on_scratch(scratch.clone(), width, move |input, plan, _| {
            let residual = scratch.floats(input.dims());
            add_rms_norm(input, residual, weight.clone(), options.with_plan(plan)).output
        }))
    }
}

impl Workload {
    /// Adds the RMS norm, with and without a residual. If an FP8 layer has this many inputs, it
    /// also adds the norms that quantise.
    #[must_use]
    pub fn with_norm(self, width: usize, gemma: bool) -> Self {
        self.with(NormCalls { width, options: NormOptions::new(1e-6).with_gemma(gemma) })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct NormCalls {
    pub width: usize,
    pub options: NormOptions,
}

impl OpCalls for NormCalls {
    fn extent(&self, workload: &Workload) -> Result<Extent, Error> {
        Ok(workload.activations(within("width", self.width, 1..=MAX_WIDTH)?))
    }

    fn step(&self, workload: &Workload, device: &Device) -> Result<Step<'static>, Error> {
        let (Self { width, options }, scratch) = (*self, Scratch::new(workload.dtype, device));
        let weight = Scratch::new(workload.weight_dtype, device).floats([width]);
        Ok(Box::new(move |rows| {
            let shape = [rows, width];
            let add =
                |input, residual| add_rms_norm(input, residual, weight.clone(), options).output;
            scratch.owned_and_shared(shape, |input| rms_norm(input, weight.clone(), options))?;
            scratch.owned_and_shared(shape, |input| add(input, scratch.floats(shape)))?;
            let shared = scratch.floats(shape);
            scratch.owned_and_shared(shape, |input| add(input, shared.clone()))
        }))
    }
}
