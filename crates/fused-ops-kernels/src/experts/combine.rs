//! The weighted sum of each token's choices, in their order. A unit does one vector.

use super::sort::{Ids, IdsLaunch};
use crate::common::{
    Hardware, Refusal, TensorView,
    dependent_launch::await_earlier_kernels,
    dry_run::launch_or_collect,
    grid::{grid_item, item_grid},
    variant::Variant,
    view::{Binder, RowCoord, Strided},
};
use cubecl::prelude::*;

/// The tensors of one launch.
pub struct Combine<'a> {
    /// `[tokens, choices, width]`. The row of an id that is out of range may hold anything.
    pub choices: &'a TensorView,
    /// `[tokens, 1, width]`, which is added last.
    pub shared: Option<&'a TensorView>,
    /// Of the same shape.
    pub output: &'a TensorView,
    /// `[tokens, 1, choices]` in i32.
    pub ids: &'a TensorView,
    /// The same in f32.
    pub weights: &'a TensorView,
    /// How many there are.
    pub experts: usize,
}

impl Combine<'_> {
    /// Runs it.
    ///
    /// # Panics
    /// If the buffers do not agree. Unchecked launches rely on this.
    pub fn launch(&self, client: &Client) -> Result<(), Refusal> {
        let (hardware, [tokens, choices, width]) = (Hardware::of(client), self.choices.shape);
        let sums = [self.output].into_iter().chain(self.shared);
        sums.clone().for_each(|sum| sum.assert_like(self.choices.dtype, [tokens, 1, width]));
        for words in [self.ids, self.weights] {
            words.assert_matrix([tokens, choices]);
            assert_eq!(words.dtype.size(), size_of::<u32>(), "ids and weights have 32 bits");
        }
        let reach = self.ids.elements().max(self.weights.elements());
        let mut binder = Binder::new(&hardware, sums.chain([self.choices]), 0, reach)?;
        let (vectors, ids) = (width / binder.vector, self.ids);
        let (grid, cube) = item_grid(&hardware, tokens * vectors);
        // SAFETY: `TensorView`s vouch for their buffers, their shapes agree, and the binder's vector fits each.
        unsafe {
            launch_or_collect!(combine_choices(
                client,
                grid,
                cube.dim(),
                binder.addresses,
                binder.vector,
                binder.bind(self.choices),
                self.shared.map(|shared| binder.bind(shared)).into(),
                binder.bind(self.output),
                IdsLaunch::new(ids.matrix_buffer(), ids.row_stride(), tokens * choices, choices),
                WeightsLaunch::new(
                    self.weights.matrix_buffer(),
                    self.weights.row_stride(),
                    self.experts as u32
                ),
                vectors,
                Variant::of([self.shared.is_some()]),
                self.choices.dtype,
            ));
        }
        Ok(())
    }
}

#[derive(CubeLaunch, CubeType)]
struct Weights {
    values: Box<[f32]>,
    token_stride: usize,
    experts: u32,
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
fn combine_choices<F: Float, N: Size>(
    choices: &Strided<F, N>,
    shared: &ComptimeOption<Strided<F, N>>,
    output: &mut Strided<F, N>,
    ids: &Ids,
    weights: &Weights,
    vectors: usize,
    #[comptime] _variant: Variant,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (count, token, vector) =
        (comptime![ids.choices], grid_item() / vectors, grid_item() % vectors);
    if token >= ids.rows / count {
        terminate!();
    }
    let (coord, mut sum) = (RowCoord { token, head: 0 }, Vector::<f32, N>::new(0.0f32));
    #[unroll(count <= 8)]
    for choice in 0..count {
        let weight = Vector::new(weights.values[token * weights.token_stride + choice]);
        let added = fma(choices.load(RowCoord { token, head: choice }, vector), weight, sum);
        sum = select(ids.at(token * count + choice) < weights.experts, added, sum);
    }
    #[comptime]
    if let ComptimeOption::Some(shared) = shared {
        sum += shared.load(coord, vector);
    }
    output.store(coord, vector, sum);
}
