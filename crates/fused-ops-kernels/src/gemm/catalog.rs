//! The kernels that plans are chosen from.

use super::{
    Format,
    cooperative::Cooperative,
    decode::Decode,
    hopper::{Feed, Hopper},
    plain::Plain,
    plan::Kernel,
    tiles::Tiles,
};
use crate::common::{Hardware, Mma};

/// Tokens and outputs, the cluster, and the staged outputs.
type HopperRow = ([usize; 2], [usize; 2], usize);

const HOPPER_BLOCKS: &[HopperRow] = &[
    ([32, 32], [1, 1], 0),
    ([32, 48], [1, 1], 0),
    ([32, 64], [1, 1], 0),
    ([32, 112], [1, 1], 0),
    ([32, 128], [1, 1], 0),
    ([64, 32], [1, 1], 0),
    ([64, 48], [1, 1], 0),
    ([64, 64], [1, 1], 0),
    ([64, 112], [1, 1], 0),
    ([64, 128], [1, 1], 0),
    ([128, 32], [1, 1], 0),
    ([128, 64], [1, 1], 0),
    ([128, 112], [1, 1], 0),
    ([128, 128], [1, 1], 0),
    ([128, 128], [2, 1], 0),
    ([128, 224], [2, 1], 0),
    ([128, 256], [2, 1], 0),
    ([192, 128], [1, 2], 0),
];
const HOPPER_CHUNKS: &[HopperRow] = &[
    ([32, 32], [1, 1], 0),
    ([32, 48], [1, 1], 0),
    ([32, 112], [1, 1], 0),
    ([32, 128], [1, 1], 0),
    ([64, 32], [1, 1], 0),
    ([64, 48], [1, 1], 0),
    ([64, 112], [1, 1], 0),
    ([64, 128], [1, 1], 0),
    ([128, 128], [1, 1], 128),
];
const HOPPER_BOXES: &[HopperRow] = &[
    ([64, 128], [1, 1], 0),
    ([128, 96], [1, 1], 96),
    ([128, 128], [1, 1], 128),
    ([128, 224], [2, 1], 112),
    ([128, 256], [2, 1], 128),
];
const GATHERED_BLOCKS: &[HopperRow] =
    &[([64, 128], [1, 1], 128), ([128, 128], [1, 1], 128), ([128, 256], [1, 1], 0)];
const GATHERED_CHUNKS: &[HopperRow] = &[([64, 128], [1, 1], 128), ([128, 128], [1, 1], 128)];
const GATHERED_BOXES: &[HopperRow] = &[([128, 256], [1, 1], 128)];
/// Groups and planes. AMD's groups have twice the tokens.
const NVIDIA_DECODE: [(usize, usize); 5] = [(1, 4), (1, 8), (1, 16), (2, 8), (4, 4)];
const NVIDIA_TILES: [(usize, usize); 3] = [(4, 4), (8, 4), (16, 4)];
const AMD_DECODE: [(usize, usize); 4] = [(1, 4), (1, 8), (1, 16), (2, 4)];
const AMD_TILES: [(usize, usize); 3] = [(4, 4), (8, 4), (8, 8)];

/// Fastest first.
pub fn instructions(hardware: &Hardware, format: Format) -> Vec<Mma> {
    match format {
        Format::Fp8 => hardware.tensor_cores.instructions().collect(),
        Format::Halves(half) => hardware.tensor_cores.on(half).into_iter().collect(),
        Format::Singles => Vec::new(),
    }
}

/// For a grouped GEMM if it `gathers`. Some may not fit the device.
pub fn kernels(hardware: &Hardware, format: Format, gathers: bool) -> impl Iterator<Item = Kernel> {
    let tables = if gathers {
        [GATHERED_BLOCKS, GATHERED_CHUNKS, GATHERED_BOXES]
    } else {
        [HOPPER_BLOCKS, HOPPER_CHUNKS, HOPPER_BOXES]
    };
    let of_row = move |feed, ([tokens, outputs], cluster, staged): HopperRow| Hopper {
        tokens,
        outputs,
        cluster,
        feed,
        staged,
        splits: false,
        gathers,
        is_gated: false,
        quantizes: false,
    };
    let feeds = [Feed::Blocks, Feed::Chunks, Feed::Boxes].into_iter().zip(tables);
    let split = Hopper { splits: true, ..of_row(Feed::Boxes, ([128, 128], [1, 1], 128)) };
    let hopper = feeds
        .flat_map(move |(feed, rows)| rows.iter().map(move |&row| of_row(feed, row)))
        .chain((!gathers).then_some(split))
        .map(Kernel::Hopper);
    let in_registers = instructions(hardware, format).into_iter().flat_map(|mma| {
        let (decode, tiles): (&[_], &[_]) = if mma.is_nvidia() {
            (&NVIDIA_DECODE, &NVIDIA_TILES)
        } else {
            (&AMD_DECODE, &AMD_TILES)
        };
        let decode = decode.iter().map(move |&(groups, planes)| Decode { groups, planes, mma });
        let tiles = tiles.iter().map(move |&(groups, planes)| Tiles { groups, planes, mma });
        decode.map(Kernel::Decode).chain(tiles.map(Kernel::Tiles))
    });
    let lanes = hardware.lanes as usize;
    let cooperative = [(16, 2), (32, 4), (64, 4)]
        .map(|(tokens, planes)| Kernel::Cooperative(Cooperative { tokens, planes, lanes }));
    let units = hardware.cube_shape_near(128).units as usize;
    let plain = [(1, 32), (4, 32), (8, 8)].map(|(tokens, k_splits)| {
        let k_splits = units.min(k_splits);
        Kernel::Plain(Plain { tokens, vectors: units / k_splits, k_splits })
    });
    hopper.chain(in_registers).chain(cooperative).chain(plain)
}
