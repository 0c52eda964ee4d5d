//! The kernel for any [`Mma`]. Each plane has 16 rows, and all share a block of keys and values in
//! shared memory.

use super::query_tile::{Grouping, QueryTile};
use crate::{
    attention::{
        finish::Finish, paging::Paging, row_softmax::RowSoftmax, rows::*, score::Scoring,
        search::Search,
    },
    common::{
        Half, Hardware,
        cast::narrow,
        dependent_launch::await_earlier_kernels,
        grid::grid_row,
        mma::{self, Fragment, Mma, line, part},
        view::Strided,
        weight::{NEG_INFINITY_BITS, from_bits},
    },
    kv_cache::store::StoreView,
};
use cubecl::prelude::*;

const PLANES: usize = 4;
/// In a tile.
pub const ROWS: usize = PLANES * mma::ROWS;
/// A lane keeps its share of a head's queries and sums in registers.
const MAX_HEAD_SIZE: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiles {
    mma: Mma,
    half: Half,
    head_size: usize,
    value_size: usize,
}

impl Tiles {
    /// If the device's tensor cores can take such heads.
    pub fn new(
        hardware: &Hardware,
        half: Half,
        [head_size, value_size]: [usize; 2],
    ) -> Option<Self> {
        let mma = hardware.tensor_cores.on(half)?;
        // With 32 lanes, the widest heads take more registers than there are.
        let widest =
            if mma.lanes() == 64 || mma.is_nvidia() { MAX_HEAD_SIZE } else { MAX_HEAD_SIZE / 2 };
        let fits = (head_size | value_size).is_multiple_of(32) && head_size <= widest;
        fits.then_some(Self { mma, half, head_size, value_size })
    }

    pub fn units(self) -> usize {
        PLANES * self.mma.lanes()
    }

    /// In a block.
    fn keys(self) -> usize {
        if self.head_size > 128 { 16 } else { 64 }
    }

    /// In a head.
    fn chunks(self) -> usize {
        self.head_size / CHUNK
    }

    /// The chunks from one staged key to the next, with padding against bank conflicts.
    fn key_pitch(self) -> usize {
        self.chunks() / 8 * 8 + if self.mma.is_nvidia() { 4 } else { self.chunks() % 8 + 1 }
    }

    /// The fragments from one staged run of values to the next.
    fn value_pitch(self) -> usize {
        self.value_size + 2
    }
}

/// A block in shared memory. Keys that do not exist are zeros, as another sequence's slot may hold NaN.
#[derive(CubeType)]
struct Block {
    /// `[key, chunk]`.
    keys: Shared<[Chunk]>,
    /// `[run of four keys, column]`.
    values: Shared<[Fragment]>,
    /// For each run, a bit for each key that exists.
    present: Shared<[u32]>,
    #[cube(comptime)]
    plan: Tiles,
}

#[cube]
impl Block {
    fn new(#[comptime] plan: Tiles) -> Block {
        let runs = comptime![plan.keys() / QUAD];
        Block {
            keys: Shared::new_slice(comptime![plan.keys() * plan.key_pitch()]),
            values: Shared::new_slice(comptime![runs * plan.value_pitch()]),
            present: Shared::new_slice(runs),
            plan,
        }
    }

    /// A unit takes one chunk of a run of keys and of their values. The whole cube must call.
    fn load<F: Float, N: Size, W: Size>(
        &mut self,
        keys: &StoreView<F, N, W>,
        values: &StoreView<F, N, W>,
        paging: &Paging,
        tile: &QueryTile,
        first: usize,
        kv_heads: usize,
    ) {
        let plan = comptime![self.plan];
        let (chunks, items) =
            (comptime![plan.chunks()], comptime![plan.keys() / QUAD * plan.chunks()]);
        sync_cube();
        for item in
            range_stepped(UNIT_POS as usize, items.runtime(), comptime![plan.units()].runtime())
        {
            let (run, chunk) = (item / chunks, item % chunks);
            let (mut loaded, mut present) = (Array::<Chunk>::new(QUAD), 0u32);
            #[unroll]
            for key in 0..QUAD {
                let slot = tile.slot(paging, first + run * QUAD + key);
                let index = (slot.number * kv_heads + tile.kv_head) * chunks + chunk;
                self.keys[(run * QUAD + key) * comptime![plan.key_pitch()] + chunk] =
                    select(slot.exists, keys.halves(index), Chunk::new(0u32));
                loaded[key] = select(slot.exists, values.halves(index), Chunk::new(0u32));
                present |= u32::cast_from(slot.exists) << key as u32;
            }
            if comptime![plan.value_size == plan.head_size].runtime()
                || chunk < comptime![plan.value_size / CHUNK]
            {
                #[unroll]
                for column in 0..CHUNK {
                    self.values[run * comptime![plan.value_pitch()] + chunk * CHUNK + column] =
                        transposed(&loaded, column);
                }
            }
            if chunk == 0 {
                self.present[run] = present;
            }
        }
        sync_cube();
    }

    /// `queries` is `[row, step]`. The whole plane must call.
    fn products(&self, queries: &Array<Chunk>) -> Sums {
        let (plan, mma) = (comptime![self.plan], comptime![self.plan.mma]);
        let steps = comptime![plan.chunks() / mma.parts()];
        let mut products = Sums::zeros(comptime![plan.keys()], mma);
        #[unroll]
        for step in 0..steps {
            let (own, last_own) =
                (queries[step], queries[comptime![(mma.lane_rows() - 1) * steps + step]]);
            #[unroll]
            for index in 0..comptime![plan.keys() / mma.columns()] {
                let start = supplied(index, mma) * comptime![plan.key_pitch()];
                let key = self.keys[start + part(mma) + comptime![step * mma.parts()]];
                #[unroll]
                for side in 0..2usize {
                    let (own, last_own) =
                        (mma::fragment(own, side, mma), mma::fragment(last_own, side, mma));
                    products.add(index, own, last_own, mma::fragment(key, side, mma));
                }
            }
        }
        products
    }

    /// `weights` is `[row, run]`. The whole plane must call.
    fn add_values(&self, sums: &mut Sums, weights: &Array<Fragment>) {
        let (plan, mma) = (comptime![self.plan], comptime![self.plan.mma]);
        let runs = comptime![plan.keys() / mma.parts() / QUAD];
        #[unroll]
        for run in 0..runs {
            let start = summed(comptime![run * QUAD], mma) / QUAD * comptime![plan.value_pitch()];
            let last = weights[comptime![(mma.lane_rows() - 1) * runs + run]];
            #[unroll]
            for index in 0..comptime![plan.value_size / mma.columns()] {
                sums.add(index, weights[run], last, self.values[start + supplied(index, mma)]);
            }
        }
    }
}

/// `N` is 8.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn prefill_tiles<F: Float, N: Size, W: Size>(
    source: &Strided<F, N>,
    output: &mut Strided<F, Const<QUAD>>,
    keys: &StoreView<F, N, W>,
    values: &StoreView<F, N, W>,
    finish: &mut Finish,
    paging: &Paging,
    scoring: &Scoring,
    grouping: &Grouping,
    #[comptime] plan: Tiles,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (mut search, kv_head) = (Search::start(), CUBE_POS_X as usize);
    let plane_lanes = comptime![plan.mma.lanes() as u32];
    let tile = QueryTile::find(
        paging,
        grouping,
        &mut search,
        grid_row(),
        kv_head,
        comptime![[ROWS, plan.keys()]],
        plane_lanes,
    );
    if tile.rows == 0 {
        terminate!();
    }
    let (mma, half) = (comptime![plan.mma], comptime![plan.half]);
    let (lane_rows, lanes) = (comptime![mma.lane_rows()], comptime![mma.line_lanes()]);
    let (steps, lane_keys) =
        (comptime![plan.chunks() / mma.parts()], comptime![plan.keys() / mma.parts()]);
    let first_row = UNIT_POS as usize / comptime![mma.lanes()] * mma::ROWS + line(mma);
    let mut queries = Array::<Chunk>::new(comptime![lane_rows * steps]);
    let mut softmaxes = Sequence::<RowSoftmax>::new();
    #[unroll]
    for row in 0..lane_rows {
        let start = source.index(tile.coord(first_row + row * 8), part(mma));
        #[unroll]
        for step in 0..steps {
            queries[row * steps + step] =
                Chunk::reinterpret(source.data[start + comptime![step * mma.parts()]]);
        }
        softmaxes.push(RowSoftmax::new());
    }

    let (mut block, mut sums) = (Block::new(plan), Sums::zeros(comptime![plan.value_size], mma));
    for number in 0..tile.blocks(comptime![plan.keys()]) {
        let first = tile.start + number * comptime![plan.keys()];
        block.load::<F, N, W>(keys, values, paging, &tile, first, grouping.kv_heads);
        let products = block.products(&queries);
        let mut weights = Array::<Fragment>::new(comptime![lane_rows * lane_keys / QUAD]);
        #[unroll]
        for row in 0..lane_rows {
            let visible = tile.visible(paging, first_row + row * 8);
            let (mut scores, mut largest) =
                (Array::<f32>::new(lane_keys), from_bits(NEG_INFINITY_BITS));
            #[unroll]
            for index in 0..lane_keys {
                let key = summed(index, mma);
                let exists = (block.present[key / QUAD] >> (index % QUAD) as u32) & 1 == 1;
                let is_seen = exists && first + key >= visible.start && first + key < visible.end;
                let score = scoring.unscaled(products.get(row, index));
                scores[index] = select(is_seen, score, from_bits(NEG_INFINITY_BITS));
                largest = max(largest, scores[index]);
            }
            let softmax = softmaxes.index_mut(row);
            sums.scale(row, softmax.advance(largest, scoring, lanes, half));
            #[unroll]
            for run in 0..comptime![lane_keys / QUAD] {
                let mut four = Vector::<f32, Const<QUAD>>::empty();
                #[unroll]
                for key in 0..QUAD {
                    four.insert(key, softmax.weigh(scores[run * QUAD + key], scoring, half));
                }
                weights[row * lane_keys / QUAD + run] =
                    Fragment::reinterpret(narrow::<F, Const<QUAD>>(four));
            }
        }
        block.add_values(&mut sums, &weights);
    }

    #[unroll]
    for row in 0..lane_rows {
        let (coord, exists) = (tile.coord(first_row + row * 8), first_row + row * 8 < tile.rows);
        let records = exists && part(mma) == 0;
        let factor = softmaxes.index(row).factor(finish, scoring, coord, records, lanes, half);
        if exists {
            #[unroll]
            for run in 0..comptime![plan.value_size / mma.parts() / QUAD] {
                let mut four = Vector::<f32, Const<QUAD>>::empty();
                #[unroll]
                for column in 0..QUAD {
                    four.insert(
                        column,
                        sums.get(row, comptime![run * QUAD + column])
                            * factor
                            * values.code_scale(),
                    );
                }
                output.store(coord, summed(comptime![run * QUAD], mma) / QUAD, four);
            }
        }
    }
}
