use super::head::*;
use crate::{
    common::{
        assembly::has_ptx, dependent_launch::await_earlier_kernels,
        extension::attribute::limit_registers, grid::grid_item, per_row::RowValues, rms::RmsParams,
        variant::Variant, view::*,
    },
    kv_cache::{store::StoreView, targets::Targets},
};
use cubecl::prelude::*;

/// Queries, keys or values.
#[derive(CubeLaunch, CubeType)]
pub struct Operand<F: Float, N: Size> {
    pub input: Strided<F, N>,
    /// Absent for values that stay where they are.
    output: ComptimeOption<Strided<F, N>>,
    #[cube(comptime)]
    _variant: Variant,
}

#[derive(CubeLaunch, CubeType)]
pub struct Norms<G: Float, N: Size> {
    query_weight: Strided<G, N>,
    key_weight: Strided<G, N>,
    rms: RmsParams,
}

#[derive(CubeLaunch, CubeType)]
pub struct Cache<F: Float, N: Size, W: Size> {
    keys: StoreView<F, N, W>,
    values: StoreView<F, N, W>,
    targets: Targets,
}

#[derive(CubeLaunch, CubeType)]
pub struct Extent {
    positions: RowValues<i32>,
    table_rows: u32,
    tokens: usize,
    /// The heads of a token: queries, keys and values.
    #[cube(comptime)]
    heads: [usize; 3],
    #[cube(comptime)]
    layout: HeadLayout,
    #[cube(comptime)]
    _variant: Variant,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
pub fn rope<F: Float, G: Float, N: Size, W: Size>(
    queries: &mut Operand<F, N>,
    keys: &mut ComptimeOption<Operand<F, N>>,
    values: &mut ComptimeOption<Operand<F, N>>,
    table: &Strided<f32, N>,
    norms: &ComptimeOption<Norms<G, N>>,
    cache: &mut ComptimeOption<Cache<F, N, W>>,
    extent: &Extent,
    #[define(F, G)] _dtypes: [ElemType; 2],
) {
    // Before Ampere, rounding to bf16 takes more.
    let converts = has_ptx(80u32);
    if comptime![extent.layout.pairs_per_lane() == 1 && converts] {
        limit_registers(40usize);
    }
    await_earlier_kernels();
    let lanes = comptime![extent.layout.lanes];
    let (first_key, kv_heads) = (comptime![extent.heads[0]], comptime![extent.heads[1]]);
    let first_value = comptime![first_key + kv_heads];
    let heads = comptime![first_value + extent.heads[2]];
    // Units past the last token repeat it without writing, since a plane's lanes must all reduce.
    let wanted = RowCoord::from_row(grid_item() / lanes, heads.runtime());
    let (token, writes) = (min(wanted.token, extent.tokens - 1), wanted.token < extent.tokens);
    let (is_query, is_value) = (wanted.head < first_key, wanted.head >= first_value);
    let is_key = !is_query && !is_value;
    let coord = RowCoord {
        token,
        head: wanted.head - select(is_query, 0, select(is_key, first_key, first_value)),
    };
    let position = u32::reinterpret(extent.positions.at(token));
    let in_table = position < extent.table_rows;

    let mut head = Head::<N>::new(UNIT_POS as usize % lanes, comptime![extent.layout]);
    if is_query {
        head.load::<F>(&queries.input, coord);
    }
    load_if::<F, N>(is_key, &mut head, &*keys, coord);
    load_if::<F, N>(is_value, &mut head, &*values, coord);

    #[comptime]
    if let ComptimeOption::Some(norms) = norms {
        let factor = head.norm_factor(&norms.rms, !is_value);
        if is_query {
            head.normalise::<G>(factor, &norms.query_weight, &norms.rms);
        } else if is_key {
            head.normalise::<G>(factor, &norms.key_weight, &norms.rms);
        }
    }
    if !is_value {
        head.rotate(table, select(in_table, position, 0) as usize);
        if !in_table {
            head.fill_with_nan();
        }
    }

    if writes {
        if is_query {
            queries.store(&head, coord);
        }
        store_if::<F, N>(is_key, &head, keys, coord);
        store_if::<F, N>(is_value, &head, values, coord);
        #[comptime]
        if let ComptimeOption::Some(cache) = cache {
            let target = cache.targets.of(token);
            cache.keys.keep_failure_mark(&target);
            cache.values.keep_failure_mark(&target);
            let start = (target.row * kv_heads + coord.head) * comptime![extent.layout.vectors];
            if target.exists && in_table && is_key {
                head.cache::<F, W>(&mut cache.keys, start);
            } else if target.exists && in_table && is_value {
                head.cache::<F, W>(&mut cache.values, start);
            }
        }
    }
}

#[cube]
impl<F: Float, N: Size> Operand<F, N> {
    pub fn store(&mut self, head: &Head<N>, coord: RowCoord) {
        #[comptime]
        if let ComptimeOption::Some(output) = &mut self.output {
            head.store::<F>(output, coord);
        }
    }
}

#[cube]
fn load_if<F: Float, N: Size>(
    wanted: bool,
    head: &mut Head<N>,
    operand: &ComptimeOption<Operand<F, N>>,
    coord: RowCoord,
) {
    #[comptime]
    if let ComptimeOption::Some(operand) = operand {
        if wanted {
            head.load::<F>(&operand.input, coord);
        }
    }
}

#[cube]
fn store_if<F: Float, N: Size>(
    wanted: bool,
    head: &Head<N>,
    operand: &mut ComptimeOption<Operand<F, N>>,
    coord: RowCoord,
) {
    #[comptime]
    if let ComptimeOption::Some(operand) = operand {
        if wanted {
            operand.store(head, coord);
        }
    }
}
