//! The quantisation of one group, which a few lanes share.

use crate::common::{
    assembly::opaque,
    blocks::{BLOCK, Blocks, CHUNK, chunk_index},
    fp8::{Codec, LARGEST, WORD, encode_special},
    reduce::group_max,
    weight::{INFINITY_BITS, from_bits},
};
use cubecl::prelude::*;

/// The scale of a group of zeros.
pub const SMALLEST_SCALE: f32 = 1e-18;
/// A lane's columns in [`Target::write_accumulators`].
const ACCUMULATED: usize = BLOCK / 4;
const CHUNK_WORDS: usize = CHUNK / WORD;

/// A unit takes a run of adjacent columns, and `BLOCK / run` lanes take a group.
#[derive(CubeLaunch, CubeType)]
pub struct Target {
    codes: Box<[Vector<u32, Const<CHUNK_WORDS>>]>,
    scales: Box<[f32]>,
    pub rows: usize,
    width: usize,
    /// In a row, with its padding.
    pub runs: usize,
    scale_pitch: usize,
    #[cube(comptime)]
    pub run: usize,
}

impl Target {
    /// Also returns the runs in a row.
    pub fn arg(blocks: &Blocks, width: usize, lanes: u32) -> (TargetLaunch, usize) {
        let ((codes, scales), layout) = (blocks.buffers(), blocks.layout);
        let run = run_of(lanes);
        let runs = layout.blocks * BLOCK / run;
        let pitch = layout.scale_pitch();
        (TargetLaunch::new(codes, scales, layout.rows, width, runs, pitch, run), runs)
    }
}

/// At least a chunk, so that the divisions and shuffles of a scale are shared by enough columns.
pub fn run_of(lanes: u32) -> usize {
    (BLOCK / lanes as usize).max(CHUNK)
}

/// Whether loops over a run are short enough to unroll.
pub fn unrolls(run: usize) -> bool {
    run <= ACCUMULATED
}

#[cube]
impl Target {
    /// Stores a run, unless it lies outside the matrix. Its values past the row's end may be anything.
    /// The whole plane must call.
    pub fn write<N: Size>(&mut self, row: usize, run: usize, values: &Array<Vector<f32, N>>) {
        let (chunks, lanes) = (comptime![self.run / CHUNK], comptime![BLOCK / self.run]);
        let mut own = Run::new::<N>(values, self.run);
        let mut amax = own.amax();
        // These kernels are instruction-bound, so the common path tests no single column.
        if amax >= INFINITY_BITS || (run + 1) * self.run > self.width {
            let inside = self.width - min(run * self.run, self.width);
            own.extract_specials(opaque(min(inside, self.run) as u32) as usize);
            amax = own.amax();
        }
        let scale = group_scale(amax, comptime![lanes as u32]);

        if row < self.rows && run < self.runs {
            let (codec, block) = (Codec::of(scale), run / lanes);
            if run.is_multiple_of(lanes) {
                self.scales[block * self.scale_pitch + row] = scale;
            }
            #[unroll(unrolls(self.run))]
            for chunk in 0..chunks {
                let mut words = Vector::<u32, Const<CHUNK_WORDS>>::empty();
                #[unroll]
                for word in 0..CHUNK_WORDS {
                    words.insert(word, own.word(&codec, chunk * CHUNK_WORDS + word));
                }
                let index = chunk_index(self.rows, block, row, run % lanes * chunks + chunk);
                self.codes[index] = words;
            }
        }
    }

    /// Stores a whole group that four lanes hold as tensor cores leave it: each has two adjacent columns of
    /// every eight. It does nothing past the last row. The whole plane must call.
    pub fn write_accumulators(
        &mut self,
        row: usize,
        block: usize,
        values: &Array<Vector<f32, Const<2>>>,
    ) {
        let mut own = Run::new::<Const<2>>(values, comptime![ACCUMULATED]);
        let mut amax = own.amax();
        if amax >= INFINITY_BITS {
            own.extract_specials(ACCUMULATED.runtime());
            amax = own.amax();
        }
        let (scale, lane) = (group_scale(amax, 4u32), UNIT_POS as usize % 4);
        let (codec, mut words) = (Codec::of(scale), Array::<u32>::new(BLOCK / CHUNK));
        #[unroll]
        for chunk in 0..BLOCK / CHUNK {
            words[chunk] = own.word(&codec, chunk);
        }
        let (first, second) = (transposed(&words, 0usize), transposed(&words, 4usize));
        if row < self.rows {
            if lane == 0 {
                self.scales[block * self.scale_pitch + row] = scale;
            }
            self.codes[chunk_index(self.rows, block, row, lane)] = first;
            self.codes[chunk_index(self.rows, block, row, lane + 4)] = second;
        }
    }
}

/// Four lanes each have a word of the four chunks from `first` on: two of its first eight columns, and two of its
/// last. Each gets one whole chunk. The whole plane must call.
#[cube]
fn transposed(words: &Array<u32>, #[comptime] first: usize) -> Vector<u32, Const<CHUNK_WORDS>> {
    let mut own = Array::<u32>::new(4usize);
    #[unroll]
    for index in 0..4usize {
        own[index] = words[first + index];
    }
    #[unroll]
    for exchange in 0..4usize {
        let (bit, low) =
            (comptime![1 + exchange / 2], comptime![exchange % 2 * (2 - exchange / 2)]);
        let (is_high, high) = (UNIT_POS as usize & bit != 0, comptime![low + bit]);
        let other = plane_shuffle_xor(select(is_high, own[low], own[high]), comptime![bit as u32]);
        own[low] = select(is_high, other, own[low]);
        own[high] = select(is_high, own[high], other);
    }
    let mut chunk = Vector::<u32, Const<CHUNK_WORDS>>::empty();
    #[unroll]
    for pair in 0..2usize {
        let (even, odd) = (own[2 * pair], own[2 * pair + 1]);
        chunk.insert(pair, (even & 0xFFFF) | (odd << 16));
        chunk.insert(pair + 2, (even >> 16) | (odd & 0xFFFF_0000));
    }
    chunk
}

/// Given each of its lanes' [`Run::amax`]. The whole plane must call.
#[cube]
fn group_scale(amax: u32, #[comptime] lanes: u32) -> f32 {
    max(from_bits(group_max::<u32>(amax, lanes)) / LARGEST, SMALLEST_SCALE)
}

/// A unit's columns.
#[derive(CubeType)]
struct Run {
    bits: Array<u32>,
    /// Words of the codes that [`Run::extract_specials`] has encoded, with zeros for the others.
    special_codes: Array<u32>,
    #[cube(comptime)]
    length: usize,
}

#[cube]
impl Run {
    fn new<N: Size>(values: &Array<Vector<f32, N>>, #[comptime] length: usize) -> Run {
        let (mut bits, vector) = (Array::<u32>::new(length), N::value());
        let mut special_codes = Array::<u32>::new(comptime![length / WORD]);
        #[unroll(unrolls(length))]
        for index in 0..comptime![length / vector] {
            let loaded = values[index];
            #[unroll]
            for lane in 0..vector {
                bits[index * vector + lane] = u32::reinterpret(loaded.extract(lane));
            }
        }
        #[unroll(unrolls(length))]
        for word in 0..comptime![length / WORD] {
            special_codes[word] = 0;
        }
        Run { bits, special_codes, length }
    }

    /// The bits of the largest magnitude. NaN is above infinity.
    fn amax(&self) -> u32 {
        let mut doubled = 0u32;
        #[unroll(unrolls(self.length))]
        for column in 0..self.length {
            doubled = max(doubled, self.bits[column] << 1);
        }
        doubled >> 1
    }

    /// Encodes the values that need no scale, and leaves zeros in their columns: infinity, NaN, and
    /// the padding after the first `inside`.
    fn extract_specials(&mut self, inside: usize) {
        #[unroll(unrolls(self.length))]
        for column in 0..self.length {
            let bits = select(column < inside, self.bits[column], 0);
            let is_finite = bits << 1 < INFINITY_BITS << 1;
            let code = select(is_finite, 0, encode_special(bits));
            self.special_codes[column / WORD] |= code << (column % WORD * 8) as u32;
            self.bits[column] = select(is_finite, bits, 0);
        }
    }

    fn word(&self, codec: &Codec, word: usize) -> u32 {
        let mut bits = Vector::<u32, Const<WORD>>::empty();
        #[unroll]
        for byte in 0..WORD {
            bits.insert(byte, self.bits[word * WORD + byte]);
        }
        codec.encode_in_range(bits) | self.special_codes[word]
    }
}
