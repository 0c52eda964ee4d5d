//! Attention within each run of tokens, with no cache.

use super::{Attended, AttentionOps, AttentionOptions, RaggedInputs};
use crate::{
    ops::kv_cache::KvCacheConfig,
    support::{
        arguments::{bare, returned, to_i32},
        check::Op,
        device::half_of,
        error::Error,
        from_host::ints,
    },
    tune::{Harness, Key, Plan, Problem, Scratch},
};
use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Int, Tensor},
};
use fused_ops_kernels::attention::{PrefillPlan, PrefillShape};

pub(super) const RAGGED: Op = Op("ragged_attention");

/// Causal attention within each sequence of a ragged batch, whose keys and values are at hand. `starts` is as
/// [`Pages::starts`](crate::Pages::starts). Each is `[tokens, heads, size]`, and a value may be narrower than
/// a key, as in the prefill of latent attention.
///
/// For sequences with a cached prefix, [merge](crate::merge_attention) it with attention that is
/// [`prefix_only`](AttentionOptions::prefix_only).
///
/// # Panics
/// As [`KvCache::attend`](crate::KvCache::attend) does, and if a value is wider than a key.
///
/// ```
/// use burn::tensor::{Device, Tensor};
/// use burn_fused_ops::{ragged_attention, upload};
///
/// let device = Device::flex();
/// let (zeros, values) = (Tensor::zeros([3, 1, 2], &device), Tensor::from_floats([[[1.0]], [[3.0]], [[5.0]]], &device));
/// let mixed = ragged_attention([zeros.clone(), zeros, values], upload(&[0, 2, 3], &device), Default::default());
/// assert_eq!(mixed.output.try_into_vec_as::<f32>()?, [1.0, 2.0, 5.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[track_caller]
pub fn ragged_attention(
    [queries, keys, values]: [Tensor<3>; 3],
    starts: Tensor<1, Int>,
    options: AttentionOptions,
) -> Attended<3> {
    let [tokens, heads, head_size] = RAGGED.heads("queries", &queries);
    let ([_, kv_heads, value_size], device, dtype) =
        (values.dims(), queries.device(), queries.dtype());
    RAGGED.like("keys", &keys, &queries, [tokens, kv_heads, head_size]);
    RAGGED.like("values", &values, &queries, [tokens, kv_heads, value_size]);
    let wanted = format_args!("values of 1 to the keys' {head_size} columns");
    RAGGED.expect((1..=head_size).contains(&value_size), wanted, value_size);
    RAGGED
        .accept(options.validate(heads, &KvCacheConfig::new([1, 1], [kv_heads, head_size], dtype)));
    RAGGED.expect(
        !options.prefix_only,
        format_args!("no `prefix_only`, as there is no cache"),
        true,
    );
    RAGGED.expect(starts.dims()[0] > 0, format_args!("one more start than sequences"), 0);
    RAGGED.same_device("starts", starts.device(), &device);
    RAGGED.buffer(tokens * heads * head_size, dtype, &device);
    for tensor in [&queries, &keys, &values] {
        RAGGED.refuse_tracked("heads", tensor);
    }
    if tokens == 0 {
        let output = Tensor::empty([0, heads, value_size], (&device, dtype));
        return Attended::new(output, Tensor::empty([0, heads], (&device, DType::F32)));
    }

    let problem = RaggedProblem { heads: [heads, kv_heads], sizes: [head_size, value_size], dtype };
    let options = options.with_plan(RAGGED.accept(options.plan.resolve(&problem, tokens, &device)));
    let starts = if starts.dims() == [1] { starts.repeat_dim(0, 2) } else { starts };
    let [queries, keys, values] = [queries, keys, values].map(bare);
    let starts = to_i32(starts.without_autodiff()).into_dispatch();
    let (output, logs) =
        Dispatch::ragged_attention(RaggedInputs { queries, keys, values, starts, options });
    Attended::new(returned(output, &device), returned(logs, &device))
}

impl Plan {
    /// The plans for a [`ragged_attention`] of `tokens`, whose keys and values have these `sizes`, best guess
    /// first.
    pub fn for_ragged_attention(
        tokens: usize,
        sizes: [usize; 2],
        dtype: DType,
        device: &Device,
    ) -> Vec<Self> {
        Self::legal::<PrefillPlan>(
            RaggedProblem { heads: [1, 1], sizes, dtype }.shape(tokens),
            device,
        )
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct RaggedProblem {
    /// Of the queries, and of the keys.
    pub heads: [usize; 2],
    /// Of a key, and of a value.
    pub sizes: [usize; 2],
    pub dtype: DType,
}

impl Problem for RaggedProblem {
    type Plan = PrefillPlan;

    fn key(&self) -> Key {
        Key::new("ragged_attention", &[self.heads, self.sizes].concat(), self.dtype)
    }

    fn shape(&self, tokens: usize) -> PrefillShape {
        let [head_size, value_size] = self.sizes;
        PrefillShape { tokens, head_size, value_size, half: half_of(self.dtype), is_fp8: false }
    }

    /// One prompt, as a start past the last token is clamped.
    fn harness(&self, _: usize, device: &Device) -> Result<Harness, Error> {
        let Self { heads: [heads, kv_heads], sizes: [head_size, value_size], dtype } = *self;
        let (scratch, starts) = (Scratch::new(dtype, device), ints(vec![0, i32::MAX], [2], device));
        Ok(Harness::on_scratch(scratch.clone(), 1, move |rows, plan, _| {
            let parts = [[heads, head_size], [kv_heads, head_size], [kv_heads, value_size]]
                .map(|[heads, size]| scratch.floats([rows.dims()[0], heads, size]));
            ragged_attention(parts, starts.clone(), AttentionOptions::default().with_plan(plan))
                .output
        }))
    }
}
