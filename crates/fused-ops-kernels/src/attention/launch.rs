use super::{
    AttentionPlan, Context, MAX_HEADS,
    finish::FinishLaunch,
    kernel::{ExtentLaunch, attend},
    latent::{
        RANGE_KEYS,
        hopper::{self, attend_latent_hopper},
        tiles::{Latent, attend_latent},
    },
    paging::PagingLaunch,
    plan::USUAL_FILL,
    prefetch::Prefetch,
    ranges::Ranges,
    rows::{CHUNK, QUAD},
    score::Scoring,
};
use crate::{
    common::{
        Half, Hardware, PerRow, Refusal, TensorView,
        blocks::{Blocks, Layout},
        dry_run::launch_or_collect,
        fp8::WORD,
        grid::row_grid,
        mma::ROWS,
        variant::Variant,
        view::{Binder, whole_buffer},
    },
    kv_cache::Store,
};
use cubecl::{prelude::*, server::Handle};

/// The tensors of one call.
pub struct Attention<'a> {
    /// `[tokens, query heads, head size]`.
    pub queries: &'a TensorView,
    /// Of the same shape, or with fewer columns. It then has the first ones of each value.
    pub output: &'a TensorView,
    /// Room for an f32 for each token and head.
    pub log_sum_exp: Option<&'a Handle>,
    /// The keys, then the values.
    pub stores: [Store; 2],
    /// Whether those are one store.
    pub is_latent: bool,
    /// Which of their tokens a query sees.
    pub context: Context,
    /// The slots in a page.
    pub page_size: usize,
    /// The page table (block table): a row of i32 pages for each sequence.
    pub table: &'a TensorView,
    /// An i32 for each sequence.
    pub lengths: PerRow,
    /// Each sequence's first token among the queries, and then the end of the last, in i32. Without
    /// them each has one.
    pub starts: Option<PerRow>,
    /// An f32 for each head.
    pub sinks: Option<PerRow>,
    /// Multiplies each dot product.
    pub scale: f32,
    /// The sliding window: how many of the newest tokens are seen.
    pub window: Option<usize>,
    /// Bounds each score by `cap × tanh(score / cap)`.
    pub soft_cap: Option<f32>,
}

impl Attention<'_> {
    /// Runs it a token at a time, in one launch, or two if sequences may be split.
    ///
    /// # Panics
    /// If the buffers do not agree. Unchecked launches rely on this.
    pub fn launch(&self, client: &Client, plan: AttentionPlan) -> Result<(), Refusal> {
        let (ranges, binder) = self.launch_ranges(client, plan)?;
        ranges.merge(client, binder);
        Ok(())
    }

    /// As [`launch`](Self::launch), for a result that is to be quantised into `blocks`, with a token's heads as
    /// one row. It returns whether its second launch did that, and left `output` incomplete.
    ///
    /// # Panics
    /// As that does.
    pub fn launch_into(
        &self,
        client: &Client,
        plan: AttentionPlan,
        blocks: &Blocks,
    ) -> Result<bool, Refusal> {
        let [tokens, heads, width] = self.output.shape;
        assert_eq!(blocks.layout, Layout::activations([tokens, heads * width]));
        let (ranges, binder) = self.launch_ranges(client, plan)?;
        let is_quantized = ranges.merge_into(client, binder.again(), blocks);
        if !is_quantized {
            ranges.merge(client, binder);
        }
        Ok(is_quantized)
    }

    /// The first launch. It also returns a binder for the second.
    fn launch_ranges(
        &self,
        client: &Client,
        plan: AttentionPlan,
    ) -> Result<(Ranges<'_>, Binder), Refusal> {
        let hardware = Hardware::of(client);
        let (dtype, [_, heads, head_size]) = (self.queries.dtype, self.queries.shape);
        let ([keys, values], mut binder) = (&self.stores, self.binder(&hardware)?);
        let (kv_heads, is_fp8) = (self.kv_heads(), keys.fp8_scale.and(values.fp8_scale).is_some());
        let is_latent = self.is_latent && kv_heads == 1 && self.fits_tiles(&binder);
        if let Some(half) = Half::of(dtype).filter(|_| is_latent) {
            let sizes = [head_size, self.output.width()];
            if !is_fp8 && hopper::fits(&hardware, sizes) {
                return Ok(self.launch_latent_on_hopper(client, plan, half, binder));
            }
            if let Some(latent) = Latent::new(&hardware, half, sizes) {
                return Ok(self.launch_latent(client, plan, latent, binder));
            }
        }

        let half = Half::of(dtype).filter(|_| keys.fp8_scale.or(values.fp8_scale).is_none());
        let group = heads / kv_heads;
        let mut geometry = plan
            .tensor_core_geometry(&hardware, group, head_size, half)
            .filter(|_| (is_fp8 || half.is_some()) && binder.vector >= WORD)
            .unwrap_or_else(|| {
                plan.geometry(&hardware, group, [head_size / binder.vector, binder.vector])
            });
        let vector = head_size / geometry.vectors;
        (binder.vector, geometry.value_vectors) = (vector, self.output.width() / vector);
        let head_blocks = heads / geometry.heads;
        let ranges = Ranges::new(self, client, plan, [head_blocks, geometry.stride()]);
        // Launched early, many long cubes would crowd onto the first processors to come free.
        let overlaps = self.queries.shape[0] * head_blocks < 2 * hardware.processors as usize;
        let prefetch = Prefetch::arg(self, if overlaps { hardware.processors } else { 0 });
        // SAFETY: `TensorView`, `PerRow` and `Store::arg` vouch for their buffers, and `binder` for
        // their agreement. The kernel clamps each start, length, token, page and vector, and the scratch
        // has room for every range of the grid.
        unsafe {
            launch_or_collect!(attend(
                client,
                row_grid(ranges.most, head_blocks),
                CubeDim::new_1d(geometry.units as u32),
                binder.addresses,
                vector,
                geometry.words_per_load(vector),
                binder.bind(self.queries),
                binder.bind(self.output),
                keys.arg_as(dtype, kv_heads * head_size, vector, geometry.mma.is_some()),
                values.arg_as(dtype, kv_heads * head_size, vector, geometry.mma.is_some()),
                ranges.partials(),
                self.paging(),
                Scoring::arg(self.scale, self.soft_cap),
                ExtentLaunch::new(group, kv_heads * geometry.loads_per_head(), ranges.splitting(), prefetch),
                geometry,
                dtype,
            ), overlaps: overlaps);
        }
        Ok((ranges, binder.again()))
    }

    fn launch_latent(
        &self,
        client: &Client,
        plan: AttentionPlan,
        latent: Latent,
        mut binder: Binder,
    ) -> (Ranges<'_>, Binder) {
        let (dtype, [_, heads, head_size]) = (self.queries.dtype, self.queries.shape);
        let head_blocks = heads.div_ceil(ROWS);
        let ranges = Ranges::new(self, client, plan, [head_blocks, RANGE_KEYS]);
        // SAFETY: as in `launch`. The kernel also clamps each head.
        unsafe {
            launch_or_collect!(attend_latent(
                client,
                row_grid(ranges.most, head_blocks),
                CubeDim::new_1d(latent.units() as u32),
                binder.addresses,
                CHUNK,
                Store::word_vector(CHUNK),
                binder.bind(self.queries),
                binder.bind(self.output),
                self.stores[0].arg(dtype, head_size, CHUNK),
                ranges.partials(),
                self.paging(),
                Scoring::arg(self.code_scale(), self.soft_cap),
                ranges.splitting(),
                latent,
                dtype,
            ));
        }
        (ranges, binder.again())
    }

    fn launch_latent_on_hopper(
        &self,
        client: &Client,
        plan: AttentionPlan,
        half: Half,
        mut binder: Binder,
    ) -> (Ranges<'_>, Binder) {
        let (dtype, [_, heads, head_size]) = (self.queries.dtype, self.queries.shape);
        let head_blocks = heads.div_ceil(hopper::HEADS);
        // A cube has a processor to itself, so it counts as all that usually share one.
        let ranges = Ranges::new(self, client, plan, [head_blocks * USUAL_FILL, RANGE_KEYS]);
        // SAFETY: as in `launch_latent`.
        unsafe {
            launch_or_collect!(attend_latent_hopper(
                client,
                row_grid(ranges.most, head_blocks),
                CubeDim::new_1d(hopper::UNITS as u32),
                binder.addresses,
                CHUNK,
                Store::word_vector(CHUNK),
                binder.bind(self.queries),
                binder.bind_as(self.output, QUAD),
                self.stores[0].arg(dtype, head_size, CHUNK),
                ranges.partials(),
                self.paging(),
                Scoring::arg(self.scale, self.soft_cap),
                ranges.splitting(),
                half,
                dtype,
            ));
        }
        (ranges, binder.again())
    }

    /// The scale of a product with a key's codes.
    pub(super) fn code_scale(&self) -> f32 {
        self.scale * self.stores[0].fp8_scale.unwrap_or(1.0)
    }

    /// Whether the kernels that stage 16-bit keys can take its tensors and its scale.
    pub(super) fn fits_tiles(&self, binder: &Binder) -> bool {
        binder.vector == CHUNK && (self.code_scale().is_normal() || self.scale == 0.0)
    }

    pub(super) fn kv_heads(&self) -> usize {
        self.stores[0].width / self.queries.shape[2]
    }

    /// Also checks that the buffers agree.
    pub(super) fn binder(&self, hardware: &Hardware) -> Result<Binder, Refusal> {
        let ([keys, values], [tokens, heads, head_size]) = (&self.stores, self.queries.shape);
        self.output
            .assert_like(self.queries.dtype, [tokens, heads, self.output.width().min(head_size)]);
        let log_bytes = (tokens * heads * size_of::<f32>()) as u64;
        assert!(
            heads.is_multiple_of(self.kv_heads())
                && heads <= MAX_HEADS
                && keys.rows >= self.page_size
                && values.rows == keys.rows
                && (self.starts.is_some() || self.table.rows() == tokens)
                && self.table.dtype.size() == size_of::<i32>()
                && self.log_sum_exp.is_none_or(|buffer| log_bytes <= buffer.size_in_used()),
            "the buffers of attention do not agree"
        );
        Binder::new(
            hardware,
            [self.queries, self.output],
            0,
            keys.elements().max(self.table.elements()),
        )
    }

    pub(super) fn paging(&self) -> PagingLaunch {
        let sequences = self.table.rows();
        PagingLaunch::new(
            self.table.matrix_buffer(),
            self.lengths.arg(sequences),
            self.starts.as_ref().map(|starts| starts.arg(sequences + 1)).into(),
            sequences,
            self.queries.shape[0],
            self.table.row_stride(),
            self.capacity() as u32,
            self.most_visible() as u32,
            (self.stores[0].rows / self.page_size).min(1 << 31) as u32,
            self.page_size,
            self.context,
            Variant::of([self.starts.is_some()]),
        )
    }

    pub(super) fn finish(&self) -> FinishLaunch {
        let heads = self.queries.shape[1];
        FinishLaunch::new(
            self.sinks.as_ref().map(|sinks| sinks.arg(heads)).into(),
            self.log_sum_exp.map(|buffer| whole_buffer(buffer, size_of::<f32>())).into(),
            heads,
            Variant::of([self.sinks.is_some(), self.log_sum_exp.is_some()]),
        )
    }

    fn capacity(&self) -> usize {
        let pages = if self.context == Context::Queries {
            self.queries.shape[0]
        } else {
            self.table.width()
        };
        pages.saturating_mul(self.page_size).min(i32::MAX as usize)
    }

    pub(super) fn most_visible(&self) -> usize {
        self.window.unwrap_or(usize::MAX).min(self.capacity())
    }
}
