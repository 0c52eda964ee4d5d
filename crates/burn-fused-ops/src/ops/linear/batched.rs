//! A projection with weights for each head.

use super::{LinearOps, LinearOptions, format_of};
use crate::{
    ops::gemm::output_shape,
    support::{check::Op, error::Error},
    tune::{Harness, Key, Plan, Problem, Scratch, copies},
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Tensor},
};
use fused_ops_kernels::gemm::{Gemm, GroupedPlan, GroupedShape, MAX_INPUTS, MAX_ROWS};

pub(super) const BATCHED: Op = Op("batched_linear");

/// [`linear`](crate::linear) for each head of `[.., heads, inputs]`, by its own part of a
/// `[heads, outputs, inputs]` weight. Latent attention absorbs its keys' and values' projections with it.
///
/// # Panics
/// As that does. Its limits on tokens and outputs count all heads.
///
/// ```
/// use burn::tensor::{Device, Tensor};
///
/// let device = Device::flex();
/// let weight = Tensor::<3>::from_floats([[[1.0, 1.0]], [[1.0, -1.0]]], &device);
/// let heads = Tensor::<2>::from_floats([[2.0, 3.0], [2.0, 3.0]], &device);
/// let projected = burn_fused_ops::batched_linear(heads, weight, Default::default());
/// assert_eq!(projected.try_into_vec_as::<f32>()?, [5.0, -1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[track_caller]
pub fn batched_linear<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<3>,
    options: LinearOptions,
) -> Tensor<D> {
    let ([tokens, found @ ..], dims @ [heads, outputs, inputs]) =
        (BATCHED.heads("an input", &input), weight.dims());
    let (device, dtype) = (input.device(), input.dtype());
    BATCHED.expect(found == [heads, inputs], format_args!("{heads} heads of {inputs}"), found);
    BATCHED.expect(weight.dtype() == dtype, format_args!("a weight in {dtype:?}"), weight.dtype());
    BATCHED.same_device("a weight", weight.device(), &device);
    for (name, found, most) in [
        ("rows", tokens * heads, MAX_ROWS),
        ("outputs", heads * outputs, MAX_ROWS),
        ("inputs", inputs, MAX_INPUTS),
    ] {
        BATCHED.expect(found <= most, format_args!("at most {most} {name}"), found);
    }
    BATCHED.buffer(tokens * heads * Gemm::pitch(outputs), dtype, &device);
    if tokens * heads * outputs == 0 || inputs == 0 {
        return Tensor::zeros(output_shape(&input.shape(), outputs), (&device, dtype));
    }
    let plan =
        BATCHED.accept(options.plan.resolve(&BatchedProblem { dims, dtype }, tokens, &device));
    let (input, weight) = (input.into_dispatch(), weight.into_dispatch());
    Tensor::from_dispatch(Dispatch::batched_linear(input, weight, options.with_plan(plan)))
}

impl Plan {
    /// The plans that can run a [`batched_linear`] of `tokens` by a weight of `dims`, best guess first.
    pub fn for_batched_linear(
        tokens: usize,
        dims: [usize; 3],
        dtype: DType,
        device: &Device,
    ) -> Vec<Self> {
        Self::legal::<GroupedPlan>(BatchedProblem { dims, dtype }.shape(tokens), device)
    }
}

#[derive(Clone, Copy)]
pub(super) struct BatchedProblem {
    /// Heads, outputs and inputs.
    pub dims: [usize; 3],
    pub dtype: DType,
}

impl Problem for BatchedProblem {
    type Plan = GroupedPlan;

    fn key(&self) -> Key {
        Key::new("batched_linear", &self.dims, self.dtype)
    }

    fn shape(&self, tokens: usize) -> GroupedShape {
        GroupedShape {
            rows: tokens * self.dims[0],
            weights: self.dims,
            format: format_of(self.dtype),
        }
    }

    fn harness(&self, _: usize, device: &Device) -> Result<Harness, Error> {
        let (dims @ [heads, outputs, inputs], scratch) =
            (self.dims, Scratch::new(self.dtype, device));
        let count = copies(heads * outputs * inputs * self.dtype.size());
        let weights: Vec<Tensor<3>> = (0..count).map(|_| scratch.floats(dims)).collect();
        Ok(Harness::on_scratch(scratch.clone(), 1, move |rows, plan, number| {
            let (input, options) =
                (scratch.floats([rows.dims()[0], heads, inputs]), LinearOptions::default());
            batched_linear(input, weights[number % count].clone(), options.with_plan(plan))
        }))
    }
}
