use super::{
    DraftInputs, Drawn, Filter, LogprobSource, MaybeLogprobs, SamplerConfig, SamplerInputs,
    SamplerState, SamplingOps,
    batch::SAMPLER,
    mask::MASK,
    tune::{MaskProblem, SamplerProblem},
};
use crate::{
    support::{
        check::as_matrix,
        rehearsal,
        view::{View, packed, per_row},
    },
    tune::Plan,
};
use burn::{backend::TensorMetadata, tensor::DType};
use burn_cubecl::{CubeBackend, ops::numeric::zeros_client, tensor::CubeTensor};
use fused_ops_kernels::{
    common::{Refusal, dry_run, overwrite},
    sampling::{self as kernels, DrawBuffers, Mask, SlotMap},
};

impl SamplingOps for CubeBackend {
    fn top_k_top_p(logits: CubeTensor, filter: Filter<Self>, plan: Plan) -> CubeTensor {
        let ([rows, vocab], dtype) = (as_matrix(&logits.shape()), logits.dtype);
        let plan =
            MASK.accept(plan.for_launch(&MaskProblem { vocab, dtype }, rows, &logits.client));
        let logits = View::matrix(logits);
        let (output, (top_k, top_p)) = (logits.separate_output(dtype), filter.into_parts());
        let (top_k, top_p) = (top_k.map(per_row), top_p.map(per_row));
        let mask = Mask {
            logits: &logits.arg,
            output: output.as_ref().map(|output| &output.arg),
            top_k: top_k.as_ref(),
            top_p: top_p.as_ref(),
        };
        MASK.accept(mask.launch(&logits.tensor.client, plan));
        output.unwrap_or(logits).tensor
    }

    fn sample(
        state: SamplerState<Self>,
        inputs: SamplerInputs<Self>,
    ) -> (SamplerState<Self>, Drawn<Self>) {
        let rows = inputs.logits.shape()[0];
        let (drawn, draws, logprobs) = outputs(&state, [rows]);
        with_step(&advanced(&state.words), &state.config, inputs, |step, _| {
            step.draw(&draws, logprobs.as_ref())
        });
        (state, drawn)
    }

    fn verify(
        state: SamplerState<Self>,
        inputs: SamplerInputs<Self>,
        drafts: DraftInputs<Self>,
    ) -> (SamplerState<Self>, Drawn<Self>, CubeTensor) {
        let [rows, most] = drafts.tokens.shape().dims();
        let ((drawn, draws, logprobs), emitted) =
            (outputs(&state, [rows, most + 1]), ids(&state.words, [rows]));
        let (counts, probabilities) =
            (drafts.counts.get().map(per_row), drafts.probabilities.get().map(View::matrix));
        let end_tokens = drafts.end_tokens.get().map(|ends| (ends.shape()[0], per_row(ends)));
        let drafts = kernels::Drafts {
            tokens: &View::matrix(drafts.tokens).arg,
            counts: counts.as_ref(),
            probabilities: probabilities.as_ref().map(|values| &values.arg),
            end_tokens: end_tokens.as_ref().map(|(len, ends)| (ends, *len)),
        };
        with_step(&advanced(&state.words), &state.config, inputs, |step, _| {
            step.verify(&drafts, &draws, &emitted.handle, logprobs.as_ref())
        });
        (state, drawn, emitted)
    }

    fn look_up(
        state: SamplerState<Self>,
        slots: CubeTensor,
        most: usize,
    ) -> (SamplerState<Self>, CubeTensor, CubeTensor) {
        let (SamplerState { words, config, .. }, rows) = (&state, slots.shape()[0]);
        let (tokens, counts) = (ids(words, [rows, most]), ids(words, [rows]));
        let slots = SlotMap {
            state: &kernels::State { words: words.handle.clone(), layout: config.layout() },
            rows: Some(&per_row(slots)),
        };
        SAMPLER.accept(kernels::look_up(
            &words.client,
            slots,
            [rows, most],
            [&tokens.handle, &counts.handle],
        ));
        (state, tokens, counts)
    }

    fn distribution(
        state: SamplerState<Self>,
        inputs: SamplerInputs<Self>,
        log: bool,
    ) -> (SamplerState<Self>, CubeTensor, CubeTensor) {
        let flagged = ids(&state.words, [inputs.logits.shape()[0]]);
        let values = with_step(&state.words, &state.config, inputs, |step, logits| {
            let values = logits.padded_sibling(DType::F32);
            step.distribution(&values.arg, &flagged.handle, log).map(|()| values.tensor)
        });
        (state, values, flagged)
    }
}

/// The results of a step whose tokens have `shape`, and their buffers.
fn outputs<const D: usize>(
    SamplerState { words, config, .. }: &SamplerState<CubeBackend>,
    shape: [usize; D],
) -> (Drawn<CubeBackend>, DrawBuffers, Option<kernels::Logprobs>) {
    let (tokens, flagged, rows) =
        (ids(words, shape), ids(words, [shape[0]]), shape.iter().product());
    let draws = DrawBuffers {
        tokens: tokens.handle.clone(),
        flags: flagged.handle.clone(),
        gives_causes: config.gives_causes,
    };
    let (buffers, logprobs) = config.logprobs.map_or((None, MaybeLogprobs::None), |source| {
        let (drawn, shape) = (packed(words, [rows], DType::F32), [rows, config.top_n]);
        let (top_tokens, top) = (ids(words, shape), packed(words, shape, DType::F32));
        let buffers = kernels::Logprobs {
            of_final: source == LogprobSource::Final,
            drawn: drawn.handle.clone(),
            top: kernels::TopBuffers {
                count: config.top_n,
                tokens: top_tokens.handle.clone(),
                logprobs: top.handle.clone(),
            },
        };
        (Some(buffers), MaybeLogprobs::Some(drawn, top_tokens, top))
    });
    (Drawn { tokens, flagged, logprobs }, draws, buffers)
}

/// An i32 output. A dry run writes none, and Burn's own ops may index by it, so there it is zeros.
fn ids<const D: usize>(like: &CubeTensor, shape: [usize; D]) -> CubeTensor {
    if dry_run::is_open(&like.client) && !shape.contains(&0) {
        return zeros_client(like.client.clone(), like.device.clone(), shape.into(), DType::I32);
    }
    packed(like, shape, DType::I32)
}

/// The words that a step advances, which in a rehearsal are a copy.
fn advanced(words: &CubeTensor) -> CubeTensor {
    if !rehearsal::is_open(&words.client) {
        return words.clone();
    }
    let (len, copy) = (words.shape()[0], packed(words, words.shape(), DType::I32));
    overwrite::launch(&words.client, &words.handle, &copy.handle, 0..len);
    copy
}

fn with_step<T>(
    words: &CubeTensor,
    config: &SamplerConfig,
    inputs: SamplerInputs<CubeBackend>,
    launch: impl FnOnce(kernels::Step<'_>, &View) -> Result<T, Refusal>,
) -> T {
    let (client, rows) = (&words.client, inputs.logits.shape()[0]);
    let problem = SamplerProblem { config: *config, dtype: inputs.logits.dtype };
    let (logits, slots) = (View::matrix(inputs.logits), inputs.slots.get().map(per_row));
    let grammar = inputs.grammar.get().map(|words| View::matrix(words).arg);
    let step = kernels::Step {
        client,
        plan: SAMPLER.accept(config.plan.for_launch(&problem, rows, client)),
        logits: &logits.arg,
        slots: SlotMap {
            state: &kernels::State { words: words.handle.clone(), layout: config.layout() },
            rows: slots.as_ref(),
        },
        grammar: grammar.as_ref(),
        truncates: config.truncation,
    };
    SAMPLER.accept(launch(step, &logits))
}
