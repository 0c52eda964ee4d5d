//! TMA's tiled copies. CubeCL's LLVM compiler cannot pass a kernel a tensor map, so a plane makes its
//! own.

use crate::common::extension::ptx::ptx;
use cubecl::{intrinsic, prelude::*};

/// The size and the alignment of a tensor map.
pub const MAP_BYTES: usize = 128;

/// A matrix of 16-bit values in global memory.
#[derive(CubeType)]
pub struct Matrix {
    pub address: u64,
    pub rows: u32,
    pub columns: u32,
    pub row_bytes: u64,
}

/// Drafts, at `draft` in shared memory, a map for boxes of `box_rows` rows of 128 bytes. They arrive
/// swizzled, with zeros past the matrix's edges. The whole plane must call.
#[cube]
pub fn draft(draft: u32, matrix: &Matrix, box_rows: u32) {
    let word = draft + UNIT_POS % 32 * 4;
    fill(draft, word, matrix.address, matrix.rows, matrix.columns, matrix.row_bytes, box_rows);
}

#[cube]
fn fill(draft: u32, word: u32, address: u64, rows: u32, columns: u32, stride: u64, box_rows: u32) {
    intrinsic!(|scope| {
        // A rank counts from 0. The element type 1 is u16, and the swizzle 3 that of 128 bytes.
        let fields = [
            ("global_address", "b64", "$address"),
            ("rank", "b32", "1"),
            ("box_dim", "b32", "0, 64"),
            ("box_dim", "b32", "1, $box_rows"),
            ("global_dim", "b32", "0, $columns"),
            ("global_dim", "b32", "1, $rows"),
            ("global_stride", "b64", "0, $stride"),
            ("element_stride", "b32", "0, 1"),
            ("element_stride", "b32", "1, 1"),
            ("elemtype", "b32", "1"),
            ("interleave_layout", "b32", "0"),
            ("swizzle_mode", "b32", "3"),
            ("fill_mode", "b32", "0"),
        ];
        let replacements = fields.map(|(field, bits, value)| {
            format!("@leads tensormap.replace.tile.{field}.shared::cta.b1024.{bits} [$draft], {value};\n")
        });
        let text = format!(
            ".reg .pred leads; st.shared.b32 [$word], 0; bar.warp.sync -1;
             elect.sync _|leads, -1; {} bar.warp.sync -1;",
            replacements.concat()
        );
        ptx!(scope, text, draft, word, address, rows, columns, stride, box_rows).emit()
    })
}

/// Copies a draft to `map` in global memory, for this plane's copies. The whole plane must call.
#[cube]
pub fn publish(draft: u32, map: u64) {
    intrinsic!(|scope| {
        // Some assemblers leave out part of the fence unless a bulk group is waited for.
        let text =
            "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
                 [$map], [$draft], 128;
             fence.proxy.tensormap::generic.acquire.gpu [$map], 128;
             cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; bar.warp.sync -1;";
        ptx!(scope, text, draft, map).emit()
    })
}

/// A box's first column and row.
#[cube]
pub fn corner(column: u32, row: u32) -> Vector<u32, Const<2>> {
    let mut corner = Vector::<u32, Const<2>>::new(column);
    corner.insert(1usize, row);
    corner
}

/// As [`bulk`](super::copy::bulk), for the box at a [`corner`].
#[cube]
pub fn copy_box(
    target: u32,
    map: u64,
    corner: Vector<u32, Const<2>>,
    barrier: u32,
    expected: u32,
    cubes: u32,
    #[comptime] multicasts: bool,
) {
    intrinsic!(|scope| {
        let (kind, mask) = if multicasts { (".multicast::cluster", ", cubes") } else { ("", "") };
        let text = format!(
            ".reg .pred leads; .reg .b16 cubes; elect.sync _|leads, -1; cvt.u16.u32 cubes, $cubes;
             @leads mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $expected;
             @leads cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes{kind}
                 [$target], [$map, $corner], [$barrier]{mask};"
        );
        ptx!(scope, text, target, map, corner, barrier, expected, cubes).emit()
    })
}
