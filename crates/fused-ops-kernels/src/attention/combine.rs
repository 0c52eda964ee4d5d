//! Merges two results of attention over disjoint keys, by their log-sum-exps.

use crate::common::{
    Hardware, Refusal, TensorView,
    dependent_launch::await_earlier_kernels,
    dry_run::launch_or_collect,
    grid::{grid_item, item_grid},
    math::exp,
    view::*,
    weight::{NEG_INFINITY_BITS, gap},
};
use cubecl::{ir::FloatKind, prelude::*};

/// A result of attention.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    /// `[tokens, heads, head size]`.
    pub output: &'a TensorView,
    /// A matrix of `[tokens, heads]`, in f32.
    pub log_sum_exp: &'a TensorView,
}

/// Writes `merged`, which shares no buffer with `parts`.
///
/// # Panics
/// If the buffers do not agree. Unchecked launches rely on this.
pub fn merge_parts(client: &Client, parts: [Part<'_>; 2], merged: Part<'_>) -> Result<(), Refusal> {
    let (hardware, all) = (Hardware::of(client), [parts[0], parts[1], merged]);
    let (dtype, shape @ [tokens, heads, head_size]) = (merged.output.dtype, merged.output.shape);
    for part in all {
        part.output.assert_like(dtype, shape);
        part.log_sum_exp.assert_like(ElemType::Float(FloatKind::F32), [tokens, 1, heads]);
    }
    let reach = all.iter().map(|part| part.log_sum_exp.elements()).max().unwrap_or(0);
    let mut binder = Binder::new(&hardware, all.map(|part| part.output), 0, reach)?;
    let vectors = head_size / binder.vector;
    let (grid, cube) = item_grid(&hardware, tokens * heads * vectors);
    let logs = |part: Part<'_>| {
        LogsLaunch::new(part.log_sum_exp.matrix_buffer(), part.log_sum_exp.row_stride())
    };
    // SAFETY: `TensorView` vouches for each buffer, the assertions for their shapes, and the kernel stops
    // at the last item.
    unsafe {
        launch_or_collect!(weigh_parts(
            client,
            grid,
            cube.dim(),
            binder.addresses,
            binder.vector,
            binder.bind(merged.output),
            binder.bind(parts[0].output),
            binder.bind(parts[1].output),
            logs(merged),
            logs(parts[0]),
            logs(parts[1]),
            ExtentLaunch::new(tokens, heads, vectors),
            dtype,
        ));
    }
    Ok(())
}

#[derive(CubeLaunch, CubeType)]
struct Logs {
    values: Box<[f32]>,
    stride: usize,
}

#[derive(CubeLaunch, CubeType)]
struct Extent {
    tokens: usize,
    heads: usize,
    vectors: usize,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
fn weigh_parts<F: Float, N: Size>(
    output: &mut Strided<F, N>,
    first: &Strided<F, N>,
    second: &Strided<F, N>,
    logs: &mut Logs,
    first_logs: &Logs,
    second_logs: &Logs,
    extent: &Extent,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (coord, vector) = (
        RowCoord::from_row(grid_item() / extent.vectors, extent.heads),
        grid_item() % extent.vectors,
    );
    if coord.token >= extent.tokens {
        terminate!();
    }
    let first_log = first_logs.values[coord.token * first_logs.stride + coord.head];
    let second_log = second_logs.values[coord.token * second_logs.stride + coord.head];
    let top = max(first_log, second_log);
    let (first_weight, second_weight) = (exp(-gap(first_log, top)), exp(-gap(second_log, top)));
    let total = first_weight + second_weight;
    let sum = weighted::<N>(first.load(coord, vector), first_log, first_weight / total)
        + weighted::<N>(second.load(coord, vector), second_log, second_weight / total);
    output.store(coord, vector, sum);
    if vector == 0 {
        logs.values[coord.token * logs.stride + coord.head] = top + total.ln();
    }
}

/// A part with no keys adds nothing, whatever its output holds.
#[cube]
fn weighted<N: Size>(values: Vector<f32, N>, log: f32, weight: f32) -> Vector<f32, N> {
    select(
        u32::reinterpret(log) == NEG_INFINITY_BITS,
        Vector::new(0.0f32),
        values * Vector::new(weight),
    )
}
