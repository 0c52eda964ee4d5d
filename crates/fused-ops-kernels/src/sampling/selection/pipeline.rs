//! The host's side of a selection: its scratch, its arguments and its launches.

use super::{
    MAX_VOCAB, SelectionPlan,
    batch::{BatchLaunch, Filters, GrammarLaunch, KernelConfig},
    chunk::RUN,
    filter::filter_candidates,
    finish::DrawBuffers,
    geometry::Geometry,
    radix_select::radix_select,
    scan::scan,
    top::TopBuffers,
};
use crate::{
    common::{
        CubeShape, Hardware, PerRow, Refusal, TensorView, dry_run::launch_or_collect,
        grid::row_grid, variant::Variant, view::whole_buffer,
    },
    sampling::slots::SlotMap,
};
use cubecl::{prelude::*, server::Handle};

/// The scan's units for a row's adjusted tokens. Room for a long history then costs few idle cubes.
const MOST_ENTRY_UNITS: usize = 4096;

/// Where the rows' settings come from, and what is wanted of them.
#[derive(Clone, Copy, Default)]
pub struct Task<'a> {
    pub top_k: Option<&'a PerRow>,
    pub top_p: Option<&'a PerRow>,
    pub slots: Option<SlotMap<'a>>,
    pub grammar: Option<&'a TensorView>,
    /// Rows of the logits' shape that a later launch writes, with the same vectors.
    pub output: Option<&'a TensorView>,
    /// Takes each row unmodified too, and lists its best tokens here if it is not wide.
    pub unmodified: Option<&'a TopBuffers>,
    pub truncates: bool,
    pub draws: bool,
    pub needs_pivot: bool,
}

pub struct Pipeline<'a> {
    pub client: &'a Client,
    pub logits: &'a TensorView,
    pub addresses: AddressType,
    pub vector: usize,
    pub dense_chunks: usize,
    pub most_chunks: usize,
    plan: SelectionPlan,
    task: Task<'a>,
    config: KernelConfig,
    scratch: Handle,
    scratch_stride: usize,
}

impl<'a> Pipeline<'a> {
    pub fn new(
        client: &'a Client,
        mut plan: SelectionPlan,
        logits: &'a TensorView,
        task: Task<'a>,
    ) -> Result<Self, Refusal> {
        let hardware = Hardware::of(client);
        let (rows, vocab) = (logits.rows(), logits.width());
        assert!(vocab <= MAX_VOCAB, "a row of {vocab} logits is too wide");
        // An unmodified row's cube takes the place of a part, so that all still run in one wave.
        let unmodified = task.unmodified.is_some();
        plan.parts = if task.truncates { (plan.parts - u32::from(unmodified)).max(1) } else { 1 };
        let result = task.output.unwrap_or(logits);
        result.assert_matrix([rows, vocab]);
        task.grammar.inspect(|grammar| grammar.assert_matrix([rows, vocab.div_ceil(32)]));

        let entries = task.slots.map_or(0, |map| map.state.layout.entries());
        let histograms = if task.truncates { plan.parts as usize } else { 0 };
        let Geometry { dense_chunks, most_chunks, columns, levels, bins, scratch_stride } =
            Geometry::new(vocab, entries, histograms, unmodified);

        let others = task
            .grammar
            .map(TensorView::elements)
            .max(task.slots.map(|map| map.state.layout.words()));
        let largest = logits.elements().max(result.elements()).max(rows * scratch_stride);
        let vectorises =
            hardware.max_vector >= RUN && logits.fits_vector(RUN) && result.fits_vector(RUN);
        Ok(Self {
            client,
            logits,
            addresses: hardware.addresses(largest.max(others.unwrap_or(0)))?,
            vector: if vectorises { RUN } else { 1 },
            dense_chunks,
            most_chunks,
            plan,
            task,
            config: KernelConfig {
                cube: plan.cube,
                columns: columns as u32,
                levels: levels as u32,
                has_entries: entries > 0,
                bins: bins as u32,
                truncates: task.truncates,
                draws: task.draws,
                needs_pivot: task.needs_pivot,
                unmodified,
                lists: task.unmodified.is_some_and(|top| top.count > 0),
            },
            scratch: client.empty(rows * scratch_stride * size_of::<u32>()),
            scratch_stride,
        })
    }

    /// Leaves each row's result in the scratch. With `draws`, the last launch also finishes the
    /// step.
    pub fn run(&self, draws: Option<&DrawBuffers>) {
        let rows = self.logits.rows();
        let draws_in = |last: bool| draws.filter(|_| last).map(|draws| draws.arg(rows)).into();
        let (client, addresses, vector, dtype) =
            (self.client, self.addresses, self.vector, self.logits.dtype);
        let (pass_grid, pass_dim) =
            self.pass(self.most_chunks.min(self.dense_chunks + MOST_ENTRY_UNITS));
        let (row_cubes, row_dim) = self.cube_per_row();
        let search_cube = self.plan.search_cube;
        let (parts, truncates) = (self.plan.parts, self.task.truncates);
        // SAFETY: see `batch`. The scratch has room for a histogram from each part.
        unsafe {
            launch_or_collect!(scan(
                client,
                pass_grid,
                pass_dim,
                addresses,
                vector,
                self.pass_batch(),
                dtype,
            ));
            let part_cubes = row_grid(rows, parts as usize + usize::from(self.config.unmodified));
            launch_or_collect!(filter_candidates(
                client,
                part_cubes,
                row_dim,
                addresses,
                vector,
                self.batch(),
                draws_in(!truncates),
                self.task.unmodified.and_then(|top| top.arg(rows)).into(),
                dtype,
            ));
            if truncates {
                launch_or_collect!(radix_select(
                    client,
                    row_cubes,
                    search_cube.dim(),
                    addresses,
                    vector,
                    self.batch_for(KernelConfig { cube: search_cube, ..self.config }),
                    draws_in(true),
                    parts,
                    dtype,
                ));
            }
        }
    }

    /// The results of the unmodified rows, as a pipeline with no slots, grammar or filters would have left them.
    pub fn into_unmodified(self) -> Self {
        assert!(self.config.unmodified, "the scratch has no unmodified rows");
        let Geometry { most_chunks, columns, levels, .. } =
            Geometry::new(self.logits.width(), 0, 0, false);
        let config = KernelConfig {
            columns: columns as u32,
            levels: levels as u32,
            has_entries: false,
            truncates: false,
            draws: false,
            needs_pivot: true,
            unmodified: false,
            lists: false,
            ..self.config
        };
        Self { task: Task::default(), most_chunks, config, ..self }
    }

    /// The grid with a unit for each of a row's `chunks`.
    pub fn pass(&self, chunks: usize) -> (CubeCount, CubeDim) {
        let units = self.plan.pass_units;
        (row_grid(self.logits.rows(), chunks.div_ceil(units as usize)), CubeDim::new_1d(units))
    }

    pub fn cube_per_row(&self) -> (CubeCount, CubeDim) {
        (row_grid(self.logits.rows(), 1), self.plan.cube.dim())
    }

    /// The argument that makes unchecked launches sound: `new` has checked each buffer's shape
    /// and sized the scratch, and kernels clamp or test every token, chunk and slot they index by.
    pub fn batch<F: Float, N: Size>(&self) -> BatchLaunch<F, N> {
        self.batch_for(self.config)
    }

    /// As [`batch`](Self::batch), less what a pass over all logits never reads, so that it is not
    /// compiled again for each vocabulary and plan.
    pub fn pass_batch<F: Float, N: Size>(&self) -> BatchLaunch<F, N> {
        let cube = CubeShape { units: 1, lanes: 1 };
        self.batch_for(KernelConfig {
            cube,
            columns: 0,
            levels: 0,
            bins: 0,
            needs_pivot: false,
            lists: false,
            ..self.config
        })
    }

    fn batch_for<F: Float, N: Size>(&self, config: KernelConfig) -> BatchLaunch<F, N> {
        let (rows, vocab, stride) =
            (self.logits.rows(), self.logits.width(), self.logits.row_stride());
        let task = &self.task;
        let has_map = task.slots.is_some_and(|slots| slots.rows.is_some());
        BatchLaunch::new(
            self.logits.matrix_buffer(),
            whole_buffer(&self.scratch, size_of::<u32>()),
            Filters::arg(task.top_k, task.top_p, rows).into(),
            task.slots.map(|slots| slots.arg(rows, vocab)).into(),
            task.grammar
                .map(|grammar| GrammarLaunch::new(grammar.matrix_buffer(), grammar.row_stride()))
                .into(),
            rows,
            vocab as u32,
            stride / self.vector,
            self.scratch_stride,
            self.dense_chunks as u32,
            self.most_chunks as u32,
            config,
            Variant::of([task.slots.is_some(), has_map, task.grammar.is_some()]),
        )
    }
}
