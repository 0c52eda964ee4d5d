use super::{LinearOptions, linear, linear_with};
use crate::{
    support::{
        device::half_of,
        error::{Error, within},
        output::StepOutput,
    },
    tune::{
        Extent, Harness, Key, MAX_ELEMENTS, OpCalls, Plan, Problem, Scratch, Step, Workload, copies,
    },
};
use burn::tensor::{DType, Device};
use fused_ops_kernels::gemm::{Format, GemmPlan, MAX_INPUTS, MAX_ROWS};

impl Plan {
    /// The plans that can run a [`linear`] of `[tokens, outputs, inputs]`, best guess first.
    pub fn for_linear(shape: [usize; 3], dtype: DType, device: &Device) -> Vec<Self> {
        Self::legal::<GemmPlan>((shape, format_of(dtype)), device)
    }
}

pub fn format_of(dtype: DType) -> Format {
    half_of(dtype).map_or(Format::Singles, Format::Halves)
}

#[derive(Clone, Copy)]
pub struct LinearProblem {
    /// Outputs and inputs.
    pub dims: [usize; 2],
    pub dtype: DType,
}

impl Problem for LinearProblem {
    type Plan = GemmPlan;

    fn key(&self) -> Key {
        Key::new("linear", &self.dims, self.dtype)
    }

    fn shape(&self, rows: usize) -> ([usize; 3], Format) {
        ([rows, self.dims[0], self.dims[1]], format_of(self.dtype))
    }

    fn harness(&self, _: usize, device: &Device) -> Result<Harness, Error> {
        let (dims @ [outputs, inputs], scratch) = (self.dims, Scratch::new(self.dtype, device));
        let mut weights = Vec::new();
        Ok(Harness::on_scratch(scratch.clone(), inputs, move |input, plan, number| {
            let copy = number % copies(outputs * inputs * scratch.dtype.size());
            weights.resize_with(weights.len().max(copy + 1), || scratch.floats(dims));
            linear_with(
                input,
                weights[copy].clone(),
                None,
                LinearOptions::default().with_plan(plan),
            )
        }))
    }
}

impl Workload {
    /// Adds a [`linear`] of `[outputs, inputs]`.
    #[must_use]
    pub fn with_linear(self, dims: [usize; 2]) -> Self {
        self.with(LinearCalls { dims })
    }
}

#[derive(Debug)]
struct LinearCalls {
    dims: [usize; 2],
}

impl OpCalls for LinearCalls {
    fn extent(&self, workload: &Workload) -> Result<Extent, Error> {
        let [outputs, inputs] = self.dims;
        within("inputs", inputs, 1..=MAX_INPUTS)?;
        within("outputs", outputs, 1..=(MAX_ELEMENTS / inputs).min(MAX_ROWS))?;
        Ok(workload.activations(outputs.max(inputs)))
    }

    fn step(&self, workload: &Workload, device: &Device) -> Result<Step<'static>, Error> {
        let (dims @ [_, inputs], scratch) = (self.dims, Scratch::new(workload.dtype, device));
        Ok(Box::new(move |rows| {
            StepOutput::from(linear(scratch.floats([rows, inputs]), scratch.floats(dims), None))
                .wait()
        }))
    }
}
