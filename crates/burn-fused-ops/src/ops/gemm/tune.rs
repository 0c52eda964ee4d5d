use super::{Fp8Layer, GemmOptions, fp8_gemm};
use crate::{
    ops::quantize::{quantize_fp8, quantizer_step},
    support::{
        arguments::MaybeInt,
        error::{Error, within},
        output::StepOutput,
    },
    tune::{
        Extent, Harness, Key, MAX_ELEMENTS, OpCalls, Plan, Problem, Scratch, Step, Workload, copies,
    },
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device},
};
use fused_ops_kernels::{
    common::blocks::Layout,
    gemm::{Format, GemmPlan, MAX_INPUTS},
    sampling::MAX_VOCAB,
};

impl Plan {
    /// The plans that can run an FP8 GEMM of `[tokens, outputs, inputs]`, best guess first.
    pub fn for_gemm(shape: [usize; 3], device: &Device) -> Vec<Self> {
        Self::legal::<GemmPlan>((shape, Format::Fp8), device)
    }
}

#[derive(Clone, Copy)]
pub struct GemmProblem {
    /// Outputs and inputs.
    pub dims: [usize; 2],
    /// Of the output.
    pub dtype: DType,
}

impl Problem for GemmProblem {
    type Plan = GemmPlan;

    fn key(&self) -> Key {
        Key::new("fp8_gemm", &self.dims, self.dtype)
    }

    fn shape(&self, rows: usize) -> ([usize; 3], Format) {
        ([rows, self.dims[0], self.dims[1]], Format::Fp8)
    }

    fn harness(&self, _: usize, device: &Device) -> Result<Harness, Error> {
        // A layer with no inputs launches as one with a single block.
        let dims @ [outputs, inputs] = [self.dims[0], self.dims[1].max(1)];
        let scratch = Scratch::new(self.dtype, device);
        let mut layers: Vec<Fp8Layer<Dispatch>> = Vec::new();
        Ok(Harness::on_scratch(scratch.clone(), inputs, move |input, plan, number| {
            let copy = number % copies(outputs * inputs);
            layers.resize_with(layers.len().max(copy + 1), || unwritten(dims, &scratch));
            fp8_gemm(
                &quantize_fp8(input),
                layers[copy].clone(),
                GemmOptions::default().with_plan(plan),
            )
        }))
    }
}

/// A layer that holds whatever its memory did.
pub fn unwritten(dims: [usize; 2], scratch: &Scratch) -> Fp8Layer<Dispatch> {
    let layout = Layout::weights(dims);
    let [words, scales] = [layout.codes() / size_of::<i32>(), layout.scales()]
        .map(|len| scratch.ints([len]).into_dispatch());
    Fp8Layer { words, scales, bias: MaybeInt::None, dims }
}

impl Workload {
    /// Adds an [`Fp8Linear`](crate::nn::Fp8Linear) of `[outputs, inputs]`, and
    /// [`quantize_fp8`](crate::quantize_fp8) for its input.
    #[must_use]
    pub fn with_fp8_linear(self, dims: [usize; 2]) -> Self {
        self.with(GemmCalls { dims })
    }
}

#[derive(Debug)]
struct GemmCalls {
    dims: [usize; 2],
}

impl OpCalls for GemmCalls {
    fn extent(&self, workload: &Workload) -> Result<Extent, Error> {
        let [outputs, inputs] = self.dims;
        within("inputs", inputs, 1..=MAX_INPUTS)?;
        within("outputs", outputs, 1..=(MAX_ELEMENTS / inputs).min(MAX_VOCAB))?;
        Ok(workload.activations(outputs.max(inputs)))
    }

    fn step(&self, workload: &Workload, device: &Device) -> Result<Step<'static>, Error> {
        let (dims @ [_, inputs], scratch) = (self.dims, Scratch::new(workload.dtype, device));
        let mut quantizers = quantizer_step(inputs, workload, device);
        Ok(Box::new(move |rows| {
            quantizers(rows)?;
            let input = quantize_fp8(scratch.floats([rows, inputs]));
            StepOutput::from(fp8_gemm(&input, unwritten(dims, &scratch), GemmOptions::default()))
                .wait()
        }))
    }
}
