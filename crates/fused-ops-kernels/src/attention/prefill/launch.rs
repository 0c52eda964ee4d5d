use super::{
    PrefillPlan,
    hopper::{
        self,
        maps::MapsLaunch,
        prefill_hopper,
        schedule::{QueueLaunch, clear_queue},
    },
    plan::Kernel,
    query_tile::{GroupingLaunch, most_tiles},
    tiles::{self, prefill_tiles},
};
use crate::{
    attention::{
        Attention, AttentionPlan, Context,
        rows::{CHUNK, QUAD},
        score::Scoring,
    },
    common::{
        Hardware, KernelPlan, Refusal, dry_run::launch_or_collect, grid::row_grid,
        view::whole_buffer,
    },
    kv_cache::Store,
};
use cubecl::prelude::*;

impl Attention<'_> {
    /// Runs it on ragged queries, whose `starts` it must have.
    ///
    /// # Panics
    /// If the buffers do not agree. Unchecked launches rely on this.
    pub fn launch_ragged(&self, client: &Client, plan: PrefillPlan) -> Result<(), Refusal> {
        assert!(self.starts.is_some(), "ragged queries need their starts");
        let hardware = Hardware::of(client);
        let (dtype, [tokens, heads, head_size]) = (self.queries.dtype, self.queries.shape);
        let ([keys, values], mut binder) = (&self.stores, self.binder(&hardware)?);
        let (scale, fits_tiles) = (self.code_scale(), self.fits_tiles(&binder));

        let (kv_heads, sequences) = (self.kv_heads(), self.table.rows());
        let group = heads / kv_heads;
        macro_rules! launch {
            ($kernel:ident, $grid:expr, $tiles:expr, $stored:expr, $settings:expr $(, $own:expr)*) => {
                // SAFETY: `TensorView`, `PerRow` and `Store::arg` vouch for their buffers, and `binder` for
                // their agreement. The kernel clamps each start, length, token and page.
                unsafe {
                    launch_or_collect!($kernel(
                        client,
                        $grid,
                        CubeDim::new_1d($settings.units() as u32),
                        binder.addresses,
                        CHUNK,
                        Store::word_vector(CHUNK),
                        binder.bind(self.queries),
                        binder.bind_as(self.output, $stored),
                        keys.arg(dtype, kv_heads * head_size, CHUNK),
                        values.arg(dtype, kv_heads * head_size, CHUNK),
                        $($own,)*
                        self.finish(),
                        self.paging(),
                        Scoring::arg(scale, self.soft_cap),
                        GroupingLaunch::new($tiles, kv_heads, group),
                        $settings,
                        dtype,
                    ))
                }
            };
        }
        match plan.0 {
            Kernel::Hopper(mut settings) if fits_tiles => {
                let count = most_tiles(tokens * group, sequences, hopper::ROWS);
                let persistent = (count * kv_heads).min(hardware.processors as usize);
                if hardware.tensor_cores.tensor_maps && keys.rows <= i32::MAX as usize {
                    let is_paged = self.context != Context::Queries;
                    settings =
                        settings.with_boxes(if is_paged { self.page_size } else { hopper::ROWS });
                }
                let words = client.empty((persistent * settings.map_bytes()).max(4));
                let maps =
                    MapsLaunch::new(whole_buffer(&words, 4), keys.rows as u32, keys.width as u32);
                let queue = queue(client, tokens * group / hopper::ROWS * kv_heads > persistent);
                let grid = CubeCount::new_1d(persistent as u32);
                launch!(prefill_hopper, grid, count, CHUNK, settings, maps, queue);
            }
            Kernel::Tiles(settings) if fits_tiles => {
                let count = most_tiles(tokens * group, sequences, tiles::ROWS);
                launch!(prefill_tiles, row_grid(count, kv_heads), count, QUAD, settings);
            }
            Kernel::PerToken(plan) => return self.launch(client, plan),
            _ => return self.launch(client, AttentionPlan::best(&hardware, (), None)?.unsplit()),
        }
        Ok(())
    }
}

/// Clearing it takes a launch, which is worth it only if the tiles outnumber the cubes.
fn queue(client: &Client, is_needed: bool) -> QueueLaunch {
    let word = client.empty(size_of::<u32>());
    let buffer = || whole_buffer(&word, size_of::<u32>());
    if is_needed {
        // SAFETY: the buffer has the one word that is written.
        unsafe {
            launch_or_collect!(clear_queue(
                client,
                CubeCount::new_1d(1),
                CubeDim::new_1d(1),
                buffer()
            ));
        }
    }
    QueueLaunch::new(buffer(), is_needed.into())
}
