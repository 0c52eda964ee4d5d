use super::{
    store::StoreView,
    targets::{Target, Targets},
};
use crate::common::{dependent_launch::await_earlier_kernels, grid::grid_item, view::*};
use cubecl::prelude::*;

/// A unit does one vector of a key and of a value.
#[derive(CubeLaunch, CubeType)]
pub struct Extent {
    items: usize,
    #[cube(comptime)]
    heads: usize,
    /// In a head.
    #[cube(comptime)]
    vectors: usize,
}

#[cube]
impl Extent {
    fn coord(&self, item: usize) -> RowCoord {
        RowCoord::from_row(item / self.vectors, self.heads.runtime())
    }

    fn store_index(&self, item: usize, target: &Target) -> usize {
        let per_token = comptime![self.heads * self.vectors];
        target.row * per_token + item % per_token
    }
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn scatter<F: Float, N: Size, W: Size>(
    keys: &Strided<F, N>,
    values: &Strided<F, N>,
    key_store: &mut StoreView<F, N, W>,
    value_store: &mut StoreView<F, N, W>,
    targets: &Targets,
    extent: &Extent,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let item = grid_item();
    if item >= extent.items {
        terminate!();
    }
    let (coord, vector) = (extent.coord(item), item % extent.vectors);
    let (key, value) = (keys.load(coord, vector), values.load(coord, vector));
    let target = targets.of(coord.token);
    key_store.keep_failure_mark(&target);
    value_store.keep_failure_mark(&target);
    if target.exists {
        key_store.write(extent.store_index(item, &target), key);
        value_store.write(extent.store_index(item, &target), value);
    }
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
pub fn gather<F: Float, N: Size, W: Size>(
    keys: &mut Strided<F, N>,
    values: &mut Strided<F, N>,
    key_store: &StoreView<F, N, W>,
    value_store: &StoreView<F, N, W>,
    targets: &Targets,
    extent: &Extent,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let item = grid_item();
    if item >= extent.items {
        terminate!();
    }
    let (coord, vector) = (extent.coord(item), item % extent.vectors);
    let target = targets.of(coord.token);
    let (key, value) = (
        key_store.read(extent.store_index(item, &target)),
        value_store.read(extent.store_index(item, &target)),
    );
    let zeros = Vector::<f32, N>::new(0.0);
    keys.store(coord, vector, select(target.exists, key, zeros));
    values.store(coord, vector, select(target.exists, value, zeros));
}
