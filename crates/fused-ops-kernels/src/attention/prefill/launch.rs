use super::{
    PrefillPlan,
    hopper::{self, prefill_hopper},
    plan::Kernel,
    query_tile::{GroupingLaunch, most_tiles},
    tiles::{self, prefill_tiles},
};
use crate::{
    attention::{
        Attention, AttentionPlan,
        rows::{CHUNK, QUAD},
        score::Scoring,
    },
    common::{Hardware, KernelPlan, Refusal, dry_run::launch_or_collect, grid::row_grid},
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
            ($kernel:ident, $grid:expr, $tiles:expr, $stored:expr, $settings:expr) => {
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
            Kernel::Hopper(settings) if fits_tiles => {
                let count = most_tiles(tokens * group, sequences, hopper::ROWS);
                let persistent = (count * kv_heads).min(hardware.processors as usize);
                launch!(
                    prefill_hopper,
                    CubeCount::new_1d(persistent as u32),
                    count,
                    CHUNK,
                    settings
                );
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
