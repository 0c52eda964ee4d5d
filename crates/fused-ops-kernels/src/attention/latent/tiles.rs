//! The kernel on any [`Mma`].
//!
//! A cube takes 16 heads of a query and one KV range, a block of 16 keys at a time. One plane's registers
//! cannot hold the sums of whole values, so the planes share out the columns: of the scores, whose
//! parts they then add up in shared memory, and of the values.

use super::{VALUE_SIZE, open_task};
use crate::{
    attention::{
        kv_range::KvRange,
        merge::{HeadSums, Partials},
        paging::Paging,
        row_softmax::RowSoftmax,
        rows::*,
        score::{INITIAL_MAX, Scoring},
        split::Splitting,
    },
    common::{
        Half, Hardware,
        cast::narrow,
        dependent_launch::await_earlier_kernels,
        mma::{self, Fragment, Mma, ROWS, line, part},
        view::Strided,
        weight::{NEG_INFINITY_BITS, from_bits},
    },
    kv_cache::store::{Fetched, StoreView},
};
use cubecl::prelude::*;

const PLANES: usize = 4;
/// In a block.
const KEYS: usize = 16;

type Quad = Vector<f32, Const<QUAD>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Latent {
    mma: Mma,
    half: Half,
    /// In a key.
    chunks: usize,
}

impl Latent {
    /// If the device's tensor cores can take such heads.
    pub fn new(
        hardware: &Hardware,
        half: Half,
        [head_size, value_size]: [usize; 2],
    ) -> Option<Self> {
        let mma = hardware.tensor_cores.on(half)?;
        let fits = value_size == VALUE_SIZE && matches!(head_size - value_size, 32 | 64);
        fits.then_some(Self { mma, half, chunks: head_size / CHUNK })
    }

    pub fn units(self) -> usize {
        PLANES * self.mma.lanes()
    }

    /// The units that load a key.
    fn loaders(self) -> usize {
        self.units() / KEYS
    }

    /// The chunks that each of them loads.
    fn loads(self) -> usize {
        self.chunks.div_ceil(self.loaders())
    }

    /// A plane's steps along a key, each of a chunk for each of the instruction's parts.
    fn steps(self) -> usize {
        self.chunks.div_ceil(PLANES * self.mma.parts())
    }

    /// Of a block, for each of a lane's rows.
    fn runs(self) -> usize {
        KEYS / self.mma.parts() / QUAD
    }

    /// A plane's passes over its part of a value, each of a chunk for each of the instruction's lines.
    fn passes(self) -> usize {
        VALUE_SIZE / CHUNK / PLANES / self.mma.columns()
    }

    fn key_pitch(self) -> usize {
        self.chunks.next_multiple_of(8) + 4
    }
}

#[cube]
fn plane(#[comptime] plan: Latent) -> usize {
    UNIT_POS as usize / comptime![plan.mma.lanes()]
}

/// The chunk of a key, or of a query, that this lane has in a step. It may be past the last.
#[cube]
fn scored_chunk(#[comptime] step: usize, #[comptime] plan: Latent) -> usize {
    (plane(plan) + step * PLANES) * comptime![plan.mma.parts()] + part(plan.mma)
}

/// The first chunk of a value that this plane has in a pass.
#[cube]
fn summed_chunks(#[comptime] pass: usize, #[comptime] plan: Latent) -> usize {
    (plane(plan) * comptime![plan.passes()] + pass) * comptime![plan.mma.columns()]
}

/// A unit's share of a block, on its way to shared memory.
#[derive(CubeType)]
struct Incoming<F: Float, N: Size, W: Size> {
    chunks: Fetched<F, N, W>,
    exists: Array<bool>,
    #[cube(comptime)]
    plan: Latent,
}

#[cube]
impl<F: Float, N: Size, W: Size> Incoming<F, N, W> {
    fn new(#[comptime] plan: Latent) -> Incoming<F, N, W> {
        let chunks = Fetched::<F, N, W>::new(comptime![plan.loads()]);
        Incoming::<F, N, W> { chunks, exists: Array::new(1usize), plan }
    }

    /// Starts to load the unit's `key`, which is on `page`.
    fn fetch(
        &mut self,
        store: &StoreView<F, N, W>,
        paging: &Paging,
        kv_range: &KvRange,
        key: usize,
        page: u32,
    ) {
        let (plan, loaders) = (comptime![self.plan], comptime![self.plan.loaders()]);
        let token = kv_range.token(paging, key, page);
        self.exists[0] = token.exists;
        #[unroll]
        for load in 0..comptime![plan.loads()] {
            let wanted = UNIT_POS as usize % loaders + load * loaders;
            let chunk = min(wanted, comptime![plan.chunks - 1].runtime());
            store.fetch(token.start + chunk, &mut self.chunks, load);
        }
    }
}

/// A block in shared memory. Keys that do not exist are zeros, as another sequence's slot may hold NaN.
#[derive(CubeType)]
struct Block {
    keys: Shared<[Chunk]>,
    /// For each key, 1 if it exists.
    present: Shared<[u32]>,
    /// Each plane's part of the scores, as `[row, run, unit]`.
    parts: Shared<[Quad]>,
    #[cube(comptime)]
    plan: Latent,
}

#[cube]
impl Block {
    fn new(#[comptime] plan: Latent) -> Block {
        Block {
            keys: Shared::new_slice(comptime![KEYS * (plan.key_pitch() + 1)]),
            present: Shared::new_slice(KEYS),
            parts: Shared::new_slice(comptime![plan.mma.lane_rows() * plan.runs() * plan.units()]),
            plan,
        }
    }

    /// The pitch keeps adjacent keys in other banks, and the shift does so for adjacent runs.
    fn start(&self, key: usize) -> usize {
        key * comptime![self.plan.key_pitch()] + key / QUAD * 2
    }

    /// The whole cube must call.
    fn fill<F: Float, N: Size, W: Size>(
        &mut self,
        store: &StoreView<F, N, W>,
        incoming: &Incoming<F, N, W>,
    ) {
        let (plan, loaders) = (comptime![self.plan], comptime![self.plan.loaders()]);
        let (key, first) = (UNIT_POS as usize / loaders, UNIT_POS as usize % loaders);
        let (start, exists) = (self.start(key), incoming.exists[0]);
        sync_cube();
        #[unroll]
        for load in 0..comptime![plan.loads()] {
            let chunk = first + load * loaders;
            if chunk < comptime![plan.chunks] {
                let loaded = store.fetched_halves(&incoming.chunks, load);
                self.keys[start + chunk] = select(exists, loaded, Chunk::new(0u32));
            }
        }
        if first == 0 {
            self.present[key] = u32::cast_from(exists);
        }
        sync_cube();
    }

    /// As `[row, run]`, given `queries` as `[row, step]`. The whole cube must call.
    fn products(&mut self, queries: &Array<Chunk>) -> Array<Quad> {
        let (plan, mma) = (comptime![self.plan], comptime![self.plan.mma]);
        let (steps, last) = (comptime![plan.steps()], comptime![plan.chunks - 1].runtime());
        let mut own = Sums::zeros(KEYS, mma);
        #[unroll]
        for step in 0..steps {
            let chunk = scored_chunk(step, plan);
            let (query, last_query) =
                (queries[step], queries[comptime![(mma.lane_rows() - 1) * steps + step]]);
            #[unroll]
            for index in 0..comptime![KEYS / mma.columns()] {
                let mut key = self.keys[self.start(supplied(index, mma)) + min(chunk, last)];
                if comptime![step + 1 == steps] {
                    key = select(chunk <= last, key, Chunk::new(0u32));
                }
                #[unroll]
                for side in 0..2usize {
                    let (query, last_query) =
                        (mma::fragment(query, side, mma), mma::fragment(last_query, side, mma));
                    own.add(index, query, last_query, mma::fragment(key, side, mma));
                }
            }
        }

        let (runs, quads) = (comptime![plan.runs()], comptime![mma.lane_rows() * plan.runs()]);
        let (units, lanes) = (comptime![plan.units()], comptime![mma.lanes()]);
        #[unroll]
        for quad in 0..quads {
            let mut four = Quad::empty();
            #[unroll]
            for key in 0..QUAD {
                four.insert(
                    key,
                    own.get(comptime![quad / runs], comptime![quad % runs * QUAD + key]),
                );
            }
            self.parts[quad * units + UNIT_POS as usize] = four;
        }
        sync_cube();
        let mut products = Array::<Quad>::new(quads);
        #[unroll]
        for quad in 0..quads {
            let first = quad * units + UNIT_POS as usize % lanes;
            let mut total = self.parts[first];
            #[unroll]
            for other in 1..PLANES {
                total += self.parts[first + other * lanes];
            }
            products[quad] = total;
        }
        products
    }

    /// `weights` is `[row, run]`. A lane supplies a chunk of each pass, a column to each instruction.
    /// The whole plane must call.
    fn add_values(&self, sums: &mut Sums, weights: &Array<Fragment>) {
        let (plan, mma) = (comptime![self.plan], comptime![self.plan.mma]);
        let runs = comptime![plan.runs()];
        #[unroll]
        for run in 0..runs {
            let first = summed(comptime![run * QUAD], mma);
            let last = weights[comptime![(mma.lane_rows() - 1) * runs + run]];
            #[unroll]
            for pass in 0..comptime![plan.passes()] {
                let mut chunks = Array::<Chunk>::new(QUAD);
                #[unroll]
                for key in 0..QUAD {
                    chunks[key] =
                        self.keys[self.start(first + key) + summed_chunks(pass, plan) + line(mma)];
                }
                #[unroll]
                for column in 0..CHUNK {
                    let values = transposed(&chunks, column);
                    sums.add(comptime![pass * CHUNK + column], weights[run], last, values);
                }
            }
        }
    }
}

/// `N` is 8.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn attend_latent<F: Float, N: Size, W: Size>(
    source: &Strided<F, N>,
    output: &mut Strided<F, N>,
    store: &StoreView<F, N, W>,
    partials: &mut Partials<N>,
    paging: &Paging,
    scoring: &Scoring,
    splitting: &Splitting,
    #[comptime] plan: Latent,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (mma, half) = (comptime![plan.mma], comptime![plan.half]);
    let (chunks, plane_lanes) = (comptime![plan.chunks], comptime![mma.lanes() as u32]);
    let (task, kv_range) = open_task::<N>(partials, paging, splitting, ROWS, chunks, plane_lanes);
    let slot_stride = chunks.runtime();
    let heads = partials.heads() - task.first.head;

    let (lane_rows, lanes) = (comptime![mma.lane_rows()], comptime![mma.line_lanes()]);
    let (steps, runs) = (comptime![plan.steps()], comptime![plan.runs()]);
    let mut queries = Array::<Chunk>::new(comptime![lane_rows * steps]);
    let mut softmaxes = Sequence::<RowSoftmax>::new();
    #[unroll]
    for row in 0..lane_rows {
        let start = source.index(task.coord(min(line(mma) + row * 8, heads - 1)), 0);
        #[unroll]
        for step in 0..steps {
            let chunk = scored_chunk(step, plan);
            let loaded = Chunk::reinterpret(source.data[start + min(chunk, slot_stride - 1)]);
            queries[row * steps + step] = select(chunk < slot_stride, loaded, Chunk::new(0u32));
        }
        softmaxes.push(RowSoftmax::new());
    }

    let (mut block, mut sums) = (Block::new(plan), Sums::zeros(VALUE_SIZE / PLANES, mma));
    if kv_range.start < kv_range.end {
        let (own, mut incoming) =
            (UNIT_POS as usize / comptime![plan.loaders()], Incoming::<F, N, W>::new(plan));
        let mut page = kv_range.page(paging, kv_range.start + own);
        incoming.fetch(store, paging, &kv_range, kv_range.start + own, page);
        page = kv_range.page(paging, kv_range.start + KEYS + own);
        // Software pipelining: the next block loads meanwhile, as does the page of the one after.
        for base in range_stepped(kv_range.start, kv_range.end, KEYS.runtime()) {
            block.fill::<F, N, W>(store, &incoming);
            if base + KEYS < kv_range.end {
                incoming.fetch(store, paging, &kv_range, base + KEYS + own, page);
                page = kv_range.page(paging, base + 2 * KEYS + own);
            }
            let products = block.products(&queries);
            let mut weights = Array::<Fragment>::new(comptime![lane_rows * runs]);
            #[unroll]
            for row in 0..lane_rows {
                let mut scores = Array::<f32>::new(comptime![runs * QUAD]);
                let mut largest = from_bits(NEG_INFINITY_BITS);
                #[unroll]
                for index in 0..comptime![runs * QUAD] {
                    let product = products[row * runs + index / QUAD].extract(index % QUAD);
                    let exists = block.present[summed(index, mma)] == 1;
                    scores[index] =
                        select(exists, scoring.unscaled(product), from_bits(NEG_INFINITY_BITS));
                    largest = max(largest, scores[index]);
                }
                let softmax = softmaxes.index_mut(row);
                sums.scale(row, softmax.advance(largest, scoring, lanes, half));
                #[unroll]
                for run in 0..runs {
                    let mut four = Quad::empty();
                    #[unroll]
                    for key in 0..QUAD {
                        four.insert(key, softmax.weigh(scores[run * QUAD + key], scoring, half));
                    }
                    weights[row * runs + run] =
                        Fragment::reinterpret(narrow::<F, Const<QUAD>>(four));
                }
            }
            block.add_values(&mut sums, &weights);
        }
    }

    let each = comptime![row_sums(mma)];
    #[unroll]
    for row in 0..lane_rows {
        let (head, softmax) = (line(mma) + row * 8, softmaxes.index(row));
        let (top, total, lowered) = softmax.stats(scoring, lanes, half);
        let (maximum, gain) =
            (select(total == 0.0, INITIAL_MAX, top), lowered * store.code_scale());
        if head < heads {
            #[unroll]
            for index in 0..comptime![plan.passes() * each] {
                let (pass, place) = (comptime![index / each], comptime![index % each]);
                let mut sum = Vector::<f32, N>::empty();
                #[unroll]
                for column in 0..CHUNK {
                    sum.insert(
                        column,
                        sums.get(row, comptime![(pass * CHUNK + column) * each + place]) * gain,
                    );
                }
                let vector = summed_chunks(pass, plan) + part(mma) * each + place;
                let own = HeadSums::<N> { head, vector, sum, maximum, total };
                partials.write::<F>(output, &task, own, VALUE_SIZE / CHUNK);
            }
        }
    }
}
