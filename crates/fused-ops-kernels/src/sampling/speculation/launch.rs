use super::{Drafts, accept::accept_drafts, fork::fork_slots, residual::DraftProbabilitiesLaunch};
use crate::{
    common::{
        Hardware, Refusal, dry_run::launch_or_collect, grid::row_grid, per_row::word_per_row,
        variant::Variant,
    },
    sampling::{DrawBuffers, Layout, Logprobs, SlotMap, State, Step, selection::pipeline::Task},
};
use cubecl::server::Handle;

impl Step<'_> {
    /// Emits the drafts that each row accepts and one token more, and advances its slot by those.
    ///
    /// The logits, the grammar, the tokens of `draws` and the logprobs have a row for each position. The
    /// slots, the flags and the packed 32-bit `counts` of emitted tokens have one for each chain.
    ///
    /// # Panics
    /// If the buffers do not agree. Unchecked launches rely on this.
    pub fn verify(
        &self,
        drafts: &Drafts<'_>,
        draws: &DrawBuffers,
        counts: &Handle,
        logprobs: Option<&Logprobs>,
    ) -> Result<(), Refusal> {
        let (client, [rows, most]) = (self.client, [drafts.tokens.rows(), drafts.tokens.width()]);
        let (positions, vocab) = (rows * (most + 1), self.logits.width());
        self.logits.assert_matrix([positions, vocab]);
        let drafter = drafts.probabilities.map(|values| {
            values.assert_matrix([rows * most, vocab]);
            assert_eq!(values.dtype.size(), size_of::<f32>(), "probabilities are f32");
            DraftProbabilitiesLaunch::new(values.matrix_buffer(), values.row_stride())
        });

        let layout = Layout { slots: positions, ..self.slots.state.layout };
        let forks = State { words: client.empty(layout.words() * size_of::<u32>()), layout };
        let forks = SlotMap { state: &forks, rows: None };
        let task = self.drawing_task(logprobs);
        let needs_pivot = task.needs_pivot || drafter.is_some();
        let pipeline = self.pipeline(Task { slots: Some(forks), needs_pivot, ..task })?;
        let views = [Some(drafts.tokens), drafts.probabilities].into_iter().flatten();
        let largest =
            views.map(|view| view.elements()).fold(self.slots.state.layout.words(), usize::max);
        let addresses = Hardware::of(client).addresses(largest)?.max(pipeline.addresses);

        let (cube, has_map) = (self.plan.cube.dim(), self.slots.rows.is_some());
        // SAFETY: see `Pipeline::batch`. Each argument has checked its buffer, the kernels clamp every count
        // and draft, and `fork_slots` writes all of a copy that later kernels index by.
        unsafe {
            launch_or_collect!(fork_slots(
                client,
                row_grid(positions, 1),
                cube,
                addresses,
                self.slots.arg(rows, vocab),
                forks.arg(positions, vocab),
                drafts.arg(vocab),
                Variant::of([has_map]),
            ));
            pipeline.run(None);
            let variant = Variant::of([has_map, drafter.is_some()]);
            launch_or_collect!(accept_drafts(
                client,
                row_grid(rows, 1),
                cube,
                addresses,
                pipeline.vector,
                pipeline.batch(),
                self.slots.arg(rows, vocab),
                drafts.arg(vocab),
                drafter.into(),
                draws.arg_for([positions, rows]),
                word_per_row(counts, rows),
                variant,
                self.logits.dtype,
            ));
        }
        logprobs.inspect(|logprobs| logprobs.write_for(pipeline, &draws.tokens));
        Ok(())
    }
}
