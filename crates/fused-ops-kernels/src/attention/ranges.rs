//! The host's side of split-K: how many KV ranges there may be, their scratch, and their merge.

use super::{
    Attention, AttentionPlan,
    merge::PartialsLaunch,
    merge_splits::{merge_and_quantize, merge_splits},
    plan::Splits,
    split::SplittingLaunch,
};
use crate::common::{
    CubeShape, Hardware,
    blocks::{BLOCK, Blocks},
    dry_run::launch_or_collect,
    grid::row_grid,
    reduce::LaneSet,
    view::{Binder, whole_buffer},
};
use crate::quantize::target::Target;
use cubecl::{prelude::*, server::Handle};

/// Of the merge, on a processor. It has no more, so that it ends at once if nothing was split.
const RESIDENT_CUBES: usize = 12;

pub struct Ranges<'a> {
    attention: &'a Attention<'a>,
    splits: Splits,
    /// Of all queries.
    pub most: usize,
    /// The sums, and their statistics.
    scratch: [Handle; 2],
    split_tokens: usize,
}

impl<'a> Ranges<'a> {
    /// A range takes `cubes` cubes, and has whole strides of tokens.
    pub fn new(
        attention: &'a Attention<'a>,
        client: &Client,
        plan: AttentionPlan,
        [cubes, stride]: [usize; 2],
    ) -> Self {
        let ([tokens, heads, width], visible) = (attention.output.shape, attention.most_visible());
        let splits =
            plan.splits(&Hardware::of(client), [tokens, cubes, heads * width], visible, stride);
        let most = tokens + splits.ranges;
        let (entries, split_tokens) =
            if splits.ranges > 0 { (most * heads, tokens) } else { (1, 0) };
        let scratch = [entries * width, 2 * (split_tokens + entries)]
            .map(|values| client.empty(values * size_of::<f32>()));
        Self { attention, splits, most, scratch, split_tokens }
    }

    pub fn splitting(&self) -> SplittingLaunch {
        let Splits { ranges, least, most_fixed, .. } = self.splits;
        SplittingLaunch::new(ranges as u32, least as u32, most_fixed as u32)
    }

    pub fn partials<N: Size>(&self) -> PartialsLaunch<N> {
        let [sums, stats] =
            self.scratch.each_ref().map(|handle| whole_buffer(handle, size_of::<f32>()));
        PartialsLaunch::new(sums, stats, self.split_tokens, self.attention.finish())
    }

    /// After the launch that fills the scratch, in that one's vectors.
    pub fn merge(&self, client: &Client, mut binder: Binder) {
        if self.splits.ranges == 0 {
            return;
        }
        let (output, hardware) = (self.attention.output, Hardware::of(client));
        let cube = hardware.cube_shape_near(128);
        let vectors = output.width() / binder.vector;
        let ([tokens, heads, _], lanes) = (output.shape, self.merge_lanes(cube));
        let cubes = (heads * vectors).div_ceil((cube.units / lanes.count) as usize);
        let rows = (RESIDENT_CUBES * hardware.processors as usize / cubes).clamp(1, tokens);
        // SAFETY: the first launch has named each token's ranges, and the kernel clamps its item.
        unsafe {
            launch_or_collect!(merge_splits(
                client,
                row_grid(rows, cubes),
                cube.dim(),
                binder.addresses,
                binder.vector,
                binder.bind(output),
                self.partials(),
                self.most,
                vectors,
                lanes,
                output.dtype,
            ));
        }
    }

    /// In place of [`merge`](Self::merge) and a quantiser. It does nothing, and returns false, if there is no
    /// merge, or if it would take too many cubes or too large a one.
    pub fn merge_into(&self, client: &Client, mut binder: Binder, blocks: &Blocks) -> bool {
        let (output, hardware) = (self.attention.output, Hardware::of(client));
        let lanes = self.merge_lanes(hardware.cube_shape_near(128));
        let cube =
            hardware.cube_shape_near((BLOCK / binder.vector * lanes.count as usize).max(128));
        let ([tokens, heads, width], items) = (output.shape, (cube.units / lanes.count) as usize);
        let cubes = (heads * width).div_ceil(items * binder.vector);
        let fits = (items * binder.vector).is_multiple_of(BLOCK)
            && tokens * cubes <= RESIDENT_CUBES * hardware.processors as usize;
        if self.splits.ranges == 0 || !fits {
            return false;
        }
        // SAFETY: as in `merge`. The caller has checked the shape of `blocks`, and the kernel tests each run.
        unsafe {
            launch_or_collect!(merge_and_quantize(
                client,
                row_grid(tokens, cubes),
                cube.dim(),
                binder.addresses,
                binder.vector,
                binder.bind(output),
                self.partials(),
                Target::arg(blocks, heads * width, cube.lanes).0,
                self.most,
                width / binder.vector,
                items,
                lanes,
                output.dtype,
            ));
        }
        true
    }

    fn merge_lanes(&self, cube: CubeShape) -> LaneSet {
        let count = self.splits.merge_lanes.min(cube.lanes);
        LaneSet { spacing: cube.lanes / count, count }
    }
}
