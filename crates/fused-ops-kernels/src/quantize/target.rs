//! The quantisation of one group, which a few lanes share.

use crate::{
    Team,
    blocks::{BLOCK, Blocks, CHUNK, chunk_index},
    parts::{
        fp8::{Codec, LARGEST},
        reduce::group_max,
        weight::{INFINITY_BITS, SIGN_BIT, from_bits},
    },
};
use cubecl::prelude::*;

/// The scale of a group of zeros.
pub const SMALLEST_SCALE: f32 = 1e-18;
/// The codes in one store, and the fewest columns that a unit takes.
const OCTET: usize = 8;
/// Added to a magnitude's bits, it makes those of infinity and NaN negative, so that a signed maximum
/// passes over them. Leaving them out by a `select` crashes LLVM 22's AMD backend.
const LIFT: u32 = SIGN_BIT - INFINITY_BITS;

/// A unit takes a run of adjacent columns, and `BLOCK / run` lanes take a group.
#[derive(CubeLaunch, CubeType)]
pub struct Target {
    codes: Box<[Vector<u32, Const<2>>]>,
    scales: Box<[f32]>,
    pub rows: usize,
    /// In a row, with its padding.
    pub runs: usize,
    scale_pitch: usize,
    #[cube(comptime)]
    pub run: usize,
}

impl Target {
    /// Also returns the runs in a row.
    pub fn arg(blocks: &Blocks, team: Team) -> (TargetLaunch, usize) {
        let ((codes, scales), layout) = (blocks.buffers(), blocks.layout);
        let run = run_of(team.lanes);
        let runs = layout.blocks * BLOCK / run;
        (TargetLaunch::new(codes, scales, layout.rows, runs, layout.scale_pitch(), run), runs)
    }
}

pub fn run_of(lanes: u32) -> usize {
    (BLOCK / lanes as usize).max(OCTET)
}

/// Whether loops over a run are short enough to write out.
pub fn unrolls(run: usize) -> bool {
    run <= 2 * OCTET
}

#[cube]
impl Target {
    /// Stores a run, which has zeros past the row's end, unless it lies outside the matrix. The whole
    /// plane must call.
    pub fn write<N: Size>(&mut self, row: usize, run: usize, values: &Array<Vector<f32, N>>) {
        let (octets, lanes) = (comptime![self.run / OCTET], comptime![BLOCK / self.run]);
        let unrolled = comptime![unrolls(self.run)];
        let mut lifted_peak = i32::reinterpret(LIFT);
        #[unroll(unrolled)]
        for octet in 0..octets {
            #[unroll]
            for index in 0..OCTET {
                let bits = u32::reinterpret(element::<N>(values, octet, index)) & !SIGN_BIT;
                lifted_peak = max(lifted_peak, i32::reinterpret(bits + LIFT));
            }
        }
        let peak = u32::reinterpret(lifted_peak) - LIFT;
        let peak = from_bits(group_max::<u32>(peak, comptime![lanes as u32]));
        let scale = max(peak / LARGEST, SMALLEST_SCALE);

        if row < self.rows && run < self.runs {
            let (codec, block) = (Codec::of(scale), run / lanes);
            if run.is_multiple_of(lanes) {
                self.scales[block * self.scale_pitch + row] = scale;
            }
            #[unroll(unrolled)]
            for octet in 0..octets {
                let mut words = Vector::<u32, Const<2>>::new(0u32);
                #[unroll]
                for index in 0..OCTET {
                    let code = codec.encode(element::<N>(values, octet, index));
                    words.insert(
                        index / 4,
                        words.extract(index / 4) | code << (index % 4 * 8) as u32,
                    );
                }
                let column = (run % lanes * octets + octet) * OCTET;
                let chunk = chunk_index(self.rows, block, row, column / CHUNK);
                self.codes[chunk * 2 + column / OCTET % 2] = words;
            }
        }
    }
}

#[cube]
fn element<N: Size>(values: &Array<Vector<f32, N>>, octet: usize, #[comptime] index: usize) -> f32 {
    let vector = N::value();
    values[octet * comptime![OCTET / vector] + comptime![index / vector]]
        .extract(comptime![index % vector])
}
