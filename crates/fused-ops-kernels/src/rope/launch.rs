use super::{
    head::HeadLayout,
    kernel::{CacheLaunch, ExtentLaunch, NormsLaunch, OperandLaunch, rope},
};
use crate::{
    common::{
        Hardware, PerRow, Refusal, Rms, TensorView, dry_run::launch_or_collect, grid::item_grid,
        variant::Variant, view::Binder,
    },
    kv_cache::{Slots, Store},
};
use cubecl::prelude::*;

/// Queries, keys or values, and where they go.
pub struct InOut {
    /// `[tokens, heads, head size]`.
    pub input: TensorView,
    /// May be `input`. Values that are only cached have none.
    pub output: Option<TensorView>,
}

/// An RMS norm of each query and key head, before the rotation.
pub struct HeadNorms {
    /// The queries' weight, then the keys', in one dtype.
    pub weights: [TensorView; 2],
    /// The settings.
    pub rms: Rms,
}

/// The tensors of one launch.
pub struct Rope {
    /// The queries.
    pub queries: InOut,
    /// The keys.
    pub keys: Option<InOut>,
    /// The values, of the keys' shape. They are not rotated.
    pub values: Option<InOut>,
    /// `[1, positions, rotary width]` in f32: cosines, then sines.
    pub table: TensorView,
    /// Pairs adjacent columns, rather than those half the rotary width apart.
    pub interleaved: bool,
    /// Rotates back, as a gradient is.
    pub inverse: bool,
    /// An i32 for each token.
    pub positions: PerRow,
    /// The norms.
    pub norms: Option<HeadNorms>,
    /// Where the keys and values are also written.
    pub cache: Option<Slots>,
}

impl Rope {
    /// Runs it all.
    pub fn launch(&self, client: &Client) -> Result<(), Refusal> {
        let hardware = Hardware::of(client);
        let (dtype, [tokens, query_heads, head_size]) =
            (self.queries.input.dtype, self.queries.input.shape);
        let [_, table_rows, rotary] = self.table.shape;
        let heads_of =
            |operand: &Option<InOut>| operand.as_ref().map_or(0, |operand| operand.input.shape[1]);
        let heads = [query_heads, heads_of(&self.keys), heads_of(&self.values)];
        self.assert_shapes(heads[1]);

        let operands =
            [Some(&self.queries), self.keys.as_ref(), self.values.as_ref()].into_iter().flatten();
        let weights = self.norms.iter().flat_map(|norms| &norms.weights);
        let tensors = operands.flat_map(InOut::tensors).chain([&self.table]).chain(weights);
        // The index type must reach every unit, as well as every element of the cache.
        let most_units = 2 * tokens * heads.iter().sum::<usize>() * head_size.div_ceil(2);
        let reach =
            self.cache.as_ref().map_or(0, |cache| cache.stores[0].elements()).max(most_units);
        let mut binder = Binder::new(&hardware, tensors, rotary / 2, reach)?;

        let (vector, vectors) = (binder.vector, head_size / binder.vector);
        let lanes = vectors.div_ceil(2).next_power_of_two().min(hardware.lanes as usize);
        let layout = HeadLayout {
            vectors,
            rotary_pairs: rotary / 2 / vector,
            interleaved: self.interleaved,
            inverse: self.inverse,
            lanes,
        };
        let (grid, cube) = item_grid(&hardware, tokens * heads.iter().sum::<usize>() * lanes);
        let cache = self.cache.as_ref().map(|cache| {
            let [keys, values] =
                cache.stores.each_ref().map(|store| store.arg(dtype, heads[1] * head_size, vector));
            CacheLaunch::new(keys, values, cache.targets(tokens))
        });
        // SAFETY: `TensorView`, `Store::arg` and `PerRow` vouch for their buffers, and `assert_shapes` for
        // their agreement. The kernel clamps or tests each token, position, slot and vector.
        unsafe {
            launch_or_collect!(rope(
                client,
                grid,
                cube.dim(),
                binder.addresses,
                vector,
                Store::word_vector(vector),
                self.queries.bind(&mut binder),
                self.keys.as_ref().map(|keys| keys.bind(&mut binder)).into(),
                self.values.as_ref().map(|values| values.bind(&mut binder)).into(),
                binder.bind(&self.table),
                self.norms
                    .as_ref()
                    .map(|HeadNorms { weights, rms }| {
                        NormsLaunch::new(
                            binder.bind(&weights[0]),
                            binder.bind(&weights[1]),
                            rms.arg(head_size),
                        )
                    })
                    .into(),
                cache.into(),
                ExtentLaunch::new(
                    self.positions.arg(tokens),
                    table_rows.min(1 << 31) as u32,
                    tokens,
                    heads,
                    layout,
                    Variant::of([self.norms.is_some(), self.cache.is_some()]),
                ),
                [dtype, self.norms.as_ref().map_or(dtype, |norms| norms.weights[0].dtype)],
            ));
        }
        Ok(())
    }

    fn assert_shapes(&self, kv_heads: usize) {
        let (dtype, shape @ [tokens, _, head_size]) =
            (self.queries.input.dtype, self.queries.input.shape);
        self.queries.tensors().for_each(|tensor| tensor.assert_like(dtype, shape));
        for tensor in self.keys.iter().chain(&self.values).flat_map(InOut::tensors) {
            tensor.assert_like(dtype, [tokens, kv_heads, head_size]);
        }
        if let Some(HeadNorms { weights, .. }) = &self.norms {
            weights
                .iter()
                .for_each(|weight| weight.assert_like(weights[0].dtype, [1, 1, head_size]));
        }
        let rotary = self.table.shape[2];
        assert!(
            self.table.dtype.size() == 4 && rotary.is_multiple_of(2) && rotary <= head_size,
            "a table that does not fit"
        );
    }
}

impl InOut {
    pub(super) fn tensors(&self) -> impl Iterator<Item = &TensorView> {
        [&self.input].into_iter().chain(&self.output)
    }

    pub(super) fn bind<F: Float, N: Size>(&self, binder: &mut Binder) -> OperandLaunch<F, N> {
        OperandLaunch::new(
            binder.bind(&self.input),
            self.output.as_ref().map(|output| binder.bind(output)).into(),
            Variant::of([self.output.is_some()]),
        )
    }
}
