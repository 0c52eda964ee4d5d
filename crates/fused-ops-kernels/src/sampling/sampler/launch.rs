use super::{
    distribution::{write_adjusted, write_dense},
    finish::finish_step,
    logprobs::write_logprobs,
};
use crate::{
    common::{Refusal, TensorView, dry_run::launch_or_collect, per_row::word_per_row},
    sampling::{
        selection::{
            DrawBuffers, SelectionPlan, TopBuffers,
            pipeline::{Pipeline, Task},
        },
        slots::SlotMap,
    },
};
use cubecl::{prelude::*, server::Handle};

/// Where logprobs go.
#[derive(Debug, Clone)]
pub struct Logprobs {
    /// Whether they are of the final distribution, or of the unmodified logits.
    pub of_final: bool,
    /// The drawn token's: a packed f32 for each row.
    pub drawn: Handle,
    /// Those of each row's best tokens.
    pub top: TopBuffers,
}

/// The inputs of one step.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    /// The device.
    pub client: &'a Client,
    /// How the work is laid over it.
    pub plan: SelectionPlan,
    /// The logits, which are only read.
    pub logits: &'a TensorView,
    /// Each row's request.
    pub slots: SlotMap<'a>,
    /// A row of 32-bit words for each row of logits.
    pub grammar: Option<&'a TensorView>,
    /// Whether requests may have min-p, top-k or top-p.
    pub truncates: bool,
}

impl<'a> Step<'a> {
    /// Draws a token for each row, and advances its slot.
    pub fn draw(&self, draws: &DrawBuffers, logprobs: Option<&Logprobs>) -> Result<(), Refusal> {
        let pipeline = self.pipeline(self.drawing_task(logprobs))?;
        if let Some(logprobs) = logprobs.filter(|logprobs| logprobs.of_final) {
            pipeline.run(None);
            logprobs.write(&pipeline, None);
            let (grid, cube_dim) = pipeline.cube_per_row();
            // SAFETY: see `Pipeline::batch`; `arg` checks the other buffers.
            unsafe {
                launch_or_collect!(finish_step(
                    self.client,
                    grid,
                    cube_dim,
                    pipeline.addresses,
                    pipeline.vector,
                    pipeline.batch(),
                    draws.arg(self.logits.rows()),
                    self.logits.dtype,
                ));
            }
            return Ok(());
        }
        pipeline.run(Some(draws));
        logprobs.inspect(|logprobs| logprobs.write_for(pipeline, &draws.tokens));
        Ok(())
    }

    /// Writes each row's final f32 probabilities, or their logarithms, and a packed 32-bit flag.
    /// The slots do not advance.
    pub fn distribution(
        &self,
        output: &'a TensorView,
        flags: &Handle,
        log: bool,
    ) -> Result<(), Refusal> {
        assert_eq!(output.dtype.size(), size_of::<f32>(), "probabilities are f32");
        let pipeline =
            self.pipeline(Task { output: Some(output), needs_pivot: true, ..self.task() })?;
        pipeline.run(None);
        let Pipeline { client, addresses, vector, dense_chunks, most_chunks, .. } = pipeline;
        let (dense_grid, cube_dim) = pipeline.pass(dense_chunks);
        let (adjusted_grid, _) = pipeline.pass(most_chunks - dense_chunks);
        let (flags, dtype) = (word_per_row(flags, self.logits.rows()), self.logits.dtype);
        // SAFETY: see `Pipeline::batch`. The pipeline's vector fits the output too, and the scan
        // leaves only tokens that are in the vocabulary.
        unsafe {
            let (batch, stride) = (pipeline.pass_batch(), output.row_stride() / vector);
            launch_or_collect!(write_dense(
                client,
                dense_grid,
                cube_dim,
                addresses,
                vector,
                batch,
                output.matrix_buffer(),
                flags,
                stride,
                log,
                dtype,
            ));
            if most_chunks > dense_chunks {
                let (batch, stride) = (pipeline.pass_batch(), output.row_stride());
                launch_or_collect!(write_adjusted(
                    client,
                    adjusted_grid,
                    cube_dim,
                    addresses,
                    vector,
                    batch,
                    output.matrix_buffer(),
                    stride,
                    log,
                    dtype,
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn drawing_task(&self, logprobs: Option<&'a Logprobs>) -> Task<'a> {
        Task {
            draws: true,
            needs_pivot: logprobs.is_some_and(|logprobs| logprobs.of_final),
            unmodified: logprobs
                .filter(|logprobs| !logprobs.of_final)
                .map(|logprobs| &logprobs.top),
            ..self.task()
        }
    }

    fn task(&self) -> Task<'a> {
        Task {
            slots: Some(self.slots),
            grammar: self.grammar,
            truncates: self.truncates,
            ..Task::default()
        }
    }

    pub(crate) fn pipeline(&self, task: Task<'a>) -> Result<Pipeline<'a>, Refusal> {
        Pipeline::new(self.client, self.plan, self.logits, task)
    }
}

impl Logprobs {
    /// Once `pipeline` has run a [`Step::drawing_task`], and `tokens` are drawn.
    pub(crate) fn write_for(&self, pipeline: Pipeline, tokens: &Handle) {
        let source = if self.of_final { pipeline } else { pipeline.into_unmodified() };
        self.write(&source, Some(tokens));
    }

    fn write(&self, pipeline: &Pipeline, drawn: Option<&Handle>) {
        let rows = pipeline.logits.rows();
        let (grid, cube_dim) = pipeline.cube_per_row();
        // SAFETY: see `Pipeline::batch`; `word_per_row` checks the other buffers.
        unsafe {
            launch_or_collect!(write_logprobs(
                pipeline.client,
                grid,
                cube_dim,
                pipeline.addresses,
                pipeline.vector,
                pipeline.batch(),
                drawn.map(|tokens| word_per_row(tokens, rows)).into(),
                word_per_row(&self.drawn, rows),
                self.top.arg(rows).into(),
                pipeline.logits.dtype,
            ));
        }
    }
}
