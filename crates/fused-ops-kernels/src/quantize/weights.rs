//! Weights into FP8, with a scale for each 128×128 block. It runs once, at load, so it is kept plain.

use super::target::SMALLEST_SCALE;
use crate::common::{
    CubeShape, Hardware, Refusal, TensorView,
    blocks::{BLOCK, Blocks, CHUNK, CHUNKS, Layout, SCALE_ROWS, chunk_index},
    dependent_launch::await_earlier_kernels,
    dry_run::launch_or_collect,
    fp8::{Codec, LARGEST, WORD},
    grid::{grid_row, row_grid},
    reduce::Reducer,
    view::{Binder, RowCoord, Strided},
    weight::{INFINITY_BITS, SIGN_BIT, from_bits},
};
use cubecl::prelude::*;

/// Quantises the `[outputs, 1, inputs]` of `weight`, in one launch.
///
/// # Panics
/// If `output` is of another shape. Unchecked launches rely on this.
pub fn quantize_weights(
    client: &Client,
    weight: &TensorView,
    output: &Blocks,
) -> Result<(), Refusal> {
    let (hardware, shape @ [rows, width]) = (Hardware::of(client), [weight.rows(), weight.width()]);
    let layout = Layout::weights(shape);
    weight.assert_matrix(shape);
    assert_eq!(output.layout, layout, "a buffer of the wrong shape");
    let mut binder = Binder::new(&hardware, [weight], 1, layout.codes())?;
    let (cube, (codes, scales)) = (hardware.cube_shape_near(256), output.buffers());
    // SAFETY: `TensorView` and `Blocks` vouch for their buffers, which have one shape. The kernel clamps
    // what it reads, and tests what it writes.
    unsafe {
        launch_or_collect!(quantize_blocks(
            client,
            row_grid(rows.div_ceil(BLOCK), layout.blocks),
            cube.dim(),
            binder.addresses,
            binder.bind(weight),
            codes,
            scales,
            ExtentLaunch::new(rows, width, layout.scale_pitch()),
            cube,
            weight.dtype,
        ));
    }
    Ok(())
}

#[derive(CubeLaunch, CubeType)]
struct Extent {
    rows: usize,
    width: usize,
    scale_pitch: usize,
}

/// A cube does one block.
#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
fn quantize_blocks<F: Float>(
    weight: &Strided<F, Const<1>>,
    codes: &mut [Vector<u32, Const<4>>],
    scales: &mut [f32],
    extent: &Extent,
    #[comptime] cube: CubeShape,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (top, block, unit) = (grid_row() * BLOCK, CUBE_POS_X as usize, UNIT_POS as usize);
    let (units, mut largest) = (comptime![cube.units as usize].runtime(), 0u32);
    for item in range_stepped(unit, (BLOCK * BLOCK).runtime(), units) {
        let value = load::<F>(weight, extent, top + item / BLOCK, block * BLOCK + item % BLOCK);
        let magnitude = u32::reinterpret(value) & !SIGN_BIT;
        largest = max(largest, select(magnitude < INFINITY_BITS, magnitude, 0));
    }
    let scale = max(from_bits(Reducer::<u32>::new(cube).max(largest)) / LARGEST, SMALLEST_SCALE);

    // The padding of the scales is stored in records too.
    for band in range_stepped(unit, (BLOCK / SCALE_ROWS).runtime(), units) {
        let index = top / SCALE_ROWS + band;
        if index < extent.scale_pitch {
            scales[block * extent.scale_pitch + index] =
                select(index * SCALE_ROWS < extent.rows, scale, 0.0);
        }
    }
    let codec = Codec::of(scale);
    for item in range_stepped(unit, (BLOCK * CHUNKS).runtime(), units) {
        let (row, chunk) = (top + item / CHUNKS, item % CHUNKS);
        let mut words = Vector::<u32, Const<4>>::empty();
        #[unroll]
        for word in 0..CHUNK / WORD {
            let mut values = Vector::<f32, Const<WORD>>::empty();
            #[unroll]
            for byte in 0..WORD {
                let column = block * BLOCK + chunk * CHUNK + word * WORD + byte;
                values.insert(byte, load::<F>(weight, extent, row, column));
            }
            words.insert(word, codec.encode_word(values));
        }
        if row < extent.rows {
            codes[chunk_index(extent.rows, block, row, chunk)] = words;
        }
    }
}

/// Past the edge it is 0.
#[cube]
fn load<F: Float>(
    weight: &Strided<F, Const<1>>,
    extent: &Extent,
    row: usize,
    column: usize,
) -> f32 {
    let coord = RowCoord { token: min(row, extent.rows - 1), head: 0 };
    let value = weight.load(coord, min(column, extent.width - 1)).extract(0usize);
    select(row < extent.rows && column < extent.width, value, 0.0)
}
