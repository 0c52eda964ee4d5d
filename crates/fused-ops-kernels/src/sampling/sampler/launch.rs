use super::{
    distribution::{write_adjusted, write_dense},
    finish::finish_step,
    logprobs::{MAX_TOP_N, TopLaunch, write_logprobs},
};
use crate::{
    common::{Refusal, TensorView, dry_run::launch_or_collect, per_row::word_per_row},
    sampling::{
        selection::{
            DrawBuffers, SelectionPlan,
            pipeline::{Pipeline, Task},
        },
        slots::SlotMap,
    },
};
use cubecl::{prelude::*, server::Handle};

/// Where logprobs go. The buffers are packed, with 32-bit elements.
#[derive(Debug, Clone)]
pub struct Logprobs {
    /// Whether they are of the final distribution, or of the unmodified logits.
    pub of_final: bool,
    /// The drawn token's, for each row.
    pub drawn: Handle,
    /// How many of the best tokens to list for a row.
    pub top_n: usize,
    /// Their ids.
    pub top_tokens: Handle,
    /// Their logprobs.
    pub top: Handle,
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
        let final_logprobs = logprobs.filter(|logprobs| logprobs.of_final);
        let pipeline = self.pipeline(Task {
            draws: true,
            needs_pivot: final_logprobs.is_some(),
            ..self.task()
        })?;
        if let Some(logprobs) = final_logprobs {
            pipeline.run(None);
            logprobs.launch(&pipeline, None);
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
        // The pool then hands the same scratch to the second pipeline.
        drop(pipeline);
        if let Some(logprobs) = logprobs {
            self.write_unmodified(logprobs, &draws.tokens)?;
        }
        Ok(())
    }

    /// The logprobs of `tokens` in the softmax of the logits.
    pub(crate) fn write_unmodified(
        &self,
        logprobs: &Logprobs,
        tokens: &Handle,
    ) -> Result<(), Refusal> {
        let unmodified = self.pipeline(Task { needs_pivot: true, ..Task::default() })?;
        unmodified.run(None);
        logprobs.launch(&unmodified, Some(tokens));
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

    pub(crate) fn task(&self) -> Task<'a> {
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
    pub(crate) fn launch(&self, pipeline: &Pipeline, drawn: Option<&Handle>) {
        assert!(self.top_n <= MAX_TOP_N, "too many top tokens");
        let rows = pipeline.logits.rows();
        let top = (self.top_n > 0).then(|| {
            let [tokens, logprobs] =
                [&self.top_tokens, &self.top].map(|top| word_per_row(top, rows * self.top_n));
            TopLaunch::new(tokens, logprobs, self.top_n as u32)
        });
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
                top.into(),
                pipeline.logits.dtype,
            ));
        }
    }
}
