//! RoPE for latent attention (MLA), which also writes the cache. A token has a rotary part of each query
//! head, one rotary key, and a latent that does not rotate.

use super::{InOut, head::*, kernel::Operand};
use crate::{
    common::{
        Hardware, PerRow, Refusal, TensorView,
        dependent_launch::await_earlier_kernels,
        dry_run::launch_or_collect,
        grid::{grid_item, item_grid},
        per_row::RowValues,
        view::*,
    },
    kv_cache::{Slots, Store, store::StoreView, targets::Targets},
};
use cubecl::prelude::*;

/// The tensors of one launch.
pub struct LatentRope {
    /// `[tokens, heads, rotary width]`, with an output.
    pub queries: InOut,
    /// The same with one head.
    pub keys: InOut,
    /// `[tokens, 1, latent width]`.
    pub latents: TensorView,
    /// As that of [`Rope`](super::Rope), as are the next two.
    pub table: TensorView,
    /// Pairs adjacent columns.
    pub interleaved: bool,
    /// An i32 for each token.
    pub positions: PerRow,
    /// Its first store gets each latent, and then its key.
    pub cache: Slots,
}

#[derive(CubeLaunch, CubeType)]
struct Extent {
    positions: RowValues<i32>,
    table_rows: u32,
    tokens: usize,
    heads: usize,
    #[cube(comptime)]
    latent_vectors: usize,
    #[cube(comptime)]
    layout: HeadLayout,
}

impl LatentRope {
    /// Runs it all.
    ///
    /// # Panics
    /// If the buffers do not agree. Unchecked launches rely on this.
    pub fn launch(&self, client: &Client) -> Result<(), Refusal> {
        let (hardware, store) = (Hardware::of(client), &self.cache.stores[0]);
        let (dtype, [tokens, heads, rotary]) = (self.queries.input.dtype, self.queries.input.shape);
        let ([_, table_rows, angles], width) = (self.table.shape, self.latents.width());
        self.queries
            .tensors()
            .for_each(|tensor| tensor.assert_like(dtype, [tokens, heads, rotary]));
        self.keys.tensors().for_each(|tensor| tensor.assert_like(dtype, [tokens, 1, rotary]));
        self.latents.assert_like(dtype, [tokens, 1, width]);
        assert!(self.table.dtype.size() == 4 && angles == rotary, "a table that does not fit");

        let tensors = self.queries.tensors().chain(self.keys.tensors());
        let reach = store.elements().max(tokens * ((heads + 1) * rotary + width));
        let mut binder =
            Binder::new(&hardware, tensors.chain([&self.latents, &self.table]), rotary / 2, reach)?;
        let (vector, pairs) = (binder.vector, rotary / 2 / binder.vector);
        let layout = HeadLayout {
            vectors: 2 * pairs,
            rotary_pairs: pairs,
            interleaved: self.interleaved,
            inverse: false,
            lanes: pairs,
        };
        let (grid, cube) = item_grid(&hardware, tokens * ((heads + 1) * pairs + width / vector));
        let (positions, table_rows) = (self.positions.arg(tokens), table_rows.min(1 << 31) as u32);
        // SAFETY: `TensorView`, `Store::arg` and `PerRow` vouch for their buffers, and the assertions for
        // their agreement. The kernel tests each token, position and slot.
        unsafe {
            launch_or_collect!(rope_latent(
                client,
                grid,
                cube.dim(),
                binder.addresses,
                vector,
                Store::word_vector(vector),
                self.queries.bind(&mut binder),
                self.keys.bind(&mut binder),
                binder.bind(&self.latents),
                binder.bind(&self.table),
                store.arg(dtype, width + rotary, vector),
                self.cache.targets(tokens),
                ExtentLaunch::new(positions, table_rows, tokens, heads, width / vector, layout),
                dtype,
            ));
        }
        Ok(())
    }
}

/// A unit does one pair of vectors of a head, or one vector of the latent.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
fn rope_latent<F: Float, N: Size, W: Size>(
    queries: &mut Operand<F, N>,
    keys: &mut Operand<F, N>,
    latents: &Strided<F, N>,
    table: &Strided<f32, N>,
    store: &mut StoreView<F, N, W>,
    targets: &Targets,
    extent: &Extent,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (layout, latent_vectors) = (comptime![extent.layout], comptime![extent.latent_vectors]);
    let (lanes, rotating) = (comptime![layout.lanes], (extent.heads + 1) * comptime![layout.lanes]);
    let (token, item) =
        (grid_item() / (rotating + latent_vectors), grid_item() % (rotating + latent_vectors));
    if token >= extent.tokens {
        terminate!();
    }
    let (position, target) = (u32::reinterpret(extent.positions.at(token)), targets.of(token));
    let in_table = position < extent.table_rows;
    let (caches, slot) =
        (target.exists && in_table, target.row * comptime![latent_vectors + layout.vectors]);
    store.keep_failure_mark(&target);

    if item < rotating {
        let (mut head, is_key) =
            (Head::<N>::new(item % lanes, layout), item / lanes == extent.heads);
        let coord = RowCoord { token, head: select(is_key, 0, item / lanes) };
        if is_key {
            head.load::<F>(&keys.input, coord);
        } else {
            head.load::<F>(&queries.input, coord);
        }
        head.rotate(table, select(in_table, position, 0) as usize);
        if !in_table {
            head.fill_with_nan();
        }
        if is_key {
            keys.store(&head, coord);
            if caches {
                head.cache::<F, W>(store, slot + latent_vectors);
            }
        } else {
            queries.store(&head, coord);
        }
    } else if caches {
        let vector = item - rotating;
        store.write(slot + vector, latents.load(RowCoord { token, head: 0 }, vector));
    }
}
