//! From router logits to each token's experts and their weights. A group of lanes has a token.

use crate::common::{
    Hardware, PerRow, Refusal, TensorView,
    dependent_launch::await_earlier_kernels,
    dry_run::launch_or_collect,
    grid::{grid_item, item_grid},
    math::exp,
    per_row::{RowValues, word_per_row},
    reduce::{group_max, group_sum},
    variant::Variant,
    view::{Binder, RowCoord, Strided},
    weight::{INFINITY_BITS, NAN_BITS, SIGN_BIT, from_bits, gap},
};
use cubecl::{prelude::*, server::Handle};

/// A token's lanes keep all its scores in registers.
pub const MAX_EXPERTS: usize = 1024;
/// Of one token.
pub const MAX_CHOICES: usize = 32;
/// A word has a bit for each.
pub const MAX_GROUPS: usize = 32;
/// The key of an expert that cannot be chosen. Every float has a higher one.
const EXCLUDED: u32 = 0;

/// How experts are chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Router {
    /// Of each token.
    pub choices: usize,
    /// Scores are sigmoids, and not a softmax.
    pub sigmoid: bool,
    /// The groups of adjacent experts, and how many of them are kept.
    pub groups: [usize; 2],
    /// Divides a token's weights by their sum.
    pub renormalizes: bool,
}

/// The tensors of one launch.
pub struct Route<'a> {
    /// `[tokens, 1, experts]`.
    pub logits: &'a TensorView,
    /// An f32 for each expert.
    pub bias: Option<PerRow>,
    /// Room for an i32 for each choice.
    pub ids: &'a Handle,
    /// The same for an f32.
    pub weights: &'a Handle,
    /// Multiplies each weight.
    pub scale: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Layout {
    router: Router,
    experts: usize,
    /// They take interleaved experts.
    lanes: u32,
    _variant: Variant,
}

impl Layout {
    fn per_lane(self) -> usize {
        self.experts.div_ceil(self.lanes as usize)
    }

    fn unrolls(self) -> bool {
        self.per_lane() <= 16
    }
}

impl Route<'_> {
    /// Runs it, in one launch.
    ///
    /// # Panics
    /// If a buffer is too small, or there is nothing to choose. Unchecked launches rely on this.
    pub fn launch(&self, client: &Client, router: Router) -> Result<(), Refusal> {
        let (hardware, [tokens, _, experts]) = (Hardware::of(client), self.logits.shape);
        let [groups, kept] = router.groups;
        assert!(
            experts.is_multiple_of(groups) && router.choices <= experts / groups * kept,
            "{router:?} does not fit {experts} experts"
        );
        let lanes = hardware.lanes.min(experts.next_power_of_two() as u32);
        let layout =
            Layout { router, experts, lanes, _variant: Variant::of([self.bias.is_some()]) };
        let reach = tokens * (lanes as usize).max(router.choices);
        let mut binder = Binder::new(&hardware, [self.logits], 1, reach)?;
        let (grid, cube) = item_grid(&hardware, tokens * lanes as usize);
        // SAFETY: `TensorView`, `PerRow` and `word_per_row` vouch for their buffers. The kernel clamps
        // what it reads, and tests what it writes.
        unsafe {
            launch_or_collect!(route(
                client,
                grid,
                cube.dim(),
                binder.addresses,
                binder.bind(self.logits),
                self.bias.as_ref().map(|bias| bias.arg(experts)).into(),
                word_per_row(self.ids, tokens * router.choices),
                word_per_row(self.weights, tokens * router.choices),
                tokens,
                self.scale,
                layout,
                self.logits.dtype,
            ));
        }
        Ok(())
    }
}

#[cube(launch_unchecked, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments, reason = "buffers are bound by position")]
fn route<F: Float>(
    logits: &Strided<F, Const<1>>,
    bias: &ComptimeOption<RowValues<f32>>,
    ids: &mut [i32],
    weights: &mut [f32],
    tokens: usize,
    scale: f32,
    #[comptime] layout: Layout,
    #[define(F)] _dtype: ElemType,
) {
    await_earlier_kernels();
    let (choices, lanes) = (comptime![layout.router.choices], comptime![layout.lanes as usize]);
    // Lanes past the last token repeat it without writing, since a plane's lanes must all reduce.
    let token = grid_item() / lanes;
    let writes = token < tokens && grid_item().is_multiple_of(lanes);
    let mut scores = Scores::new::<F>(logits, min(token, tokens - 1), layout);
    let has_nan = scores.rank(bias);
    if comptime![layout.router.groups[1] < layout.router.groups[0]] {
        scores.keep_best_groups();
    }

    let (mut chosen, mut total) = (Array::<f32>::new(choices), 0.0f32);
    #[unroll(choices <= 8)]
    for choice in 0..choices {
        let (_, expert) = scores.best(0, comptime![layout.experts].runtime(), u32::MAX.runtime());
        chosen[choice] = scores.take(expert);
        total += chosen[choice];
        if writes {
            ids[token * choices + choice] = expert as i32;
        }
    }
    let divisor =
        select(comptime![layout.router.renormalizes].runtime() && total != 0.0, total, 1.0);
    if writes {
        #[unroll(choices <= 8)]
        for choice in 0..choices {
            weights[token * choices + choice] =
                select(has_nan, from_bits(NAN_BITS), chosen[choice] / divisor * scale);
        }
    }
}

/// A lane's share of a token's experts. The whole plane must call each method.
#[derive(CubeType)]
struct Scores {
    values: Array<f32>,
    /// Each score with its bias, as an integer of the same order.
    keys: Array<u32>,
    #[cube(comptime)]
    layout: Layout,
}

/// Which one this lane has at `place`. It may be past the last.
#[cube]
fn expert_at(place: usize, #[comptime] layout: Layout) -> u32 {
    UNIT_POS % comptime![layout.lanes] + place as u32 * comptime![layout.lanes]
}

#[cube]
fn is_nan(value: f32) -> bool {
    u32::reinterpret(value) & !SIGN_BIT > INFINITY_BITS
}

#[cube]
fn key_of(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(bits >= SIGN_BIT, !bits, bits | SIGN_BIT)
}

#[cube]
fn value_of(key: u32) -> f32 {
    from_bits(select(key >= SIGN_BIT, key ^ SIGN_BIT, !key))
}

#[cube]
impl Scores {
    fn new<F: Float>(
        logits: &Strided<F, Const<1>>,
        token: usize,
        #[comptime] layout: Layout,
    ) -> Scores {
        let (count, lanes) = (comptime![layout.per_lane()], comptime![layout.lanes]);
        let last = comptime![layout.experts as u32 - 1].runtime();
        let (mut values, mut top) = (Array::<f32>::new(count), EXCLUDED.runtime());
        #[unroll(layout.unrolls())]
        for place in 0..count {
            let expert = min(expert_at(place, layout), last) as usize;
            values[place] = logits.load(RowCoord { token, head: 0 }, expert).extract(0usize);
            top = max(top, key_of(values[place]));
        }
        let (largest, mut total) = (value_of(group_max::<u32>(top, lanes)), 0.0f32);
        #[unroll(layout.unrolls())]
        for place in 0..count {
            let logit = values[place];
            let score = if comptime![layout.router.sigmoid] {
                let small = exp(-logit.abs());
                select(logit < 0.0, small, 1.0) / (1.0 + small)
            } else {
                exp(-gap(logit, largest))
            };
            values[place] = select(is_nan(logit), from_bits(NAN_BITS), score);
            total += select(expert_at(place, layout) <= last, score, 0.0);
        }
        if comptime![!layout.router.sigmoid] {
            total = group_sum(total, lanes);
            #[unroll(layout.unrolls())]
            for place in 0..count {
                values[place] /= total;
            }
        }
        Scores { values, keys: Array::new(count), layout }
    }

    /// Makes the keys, and returns whether any is of NaN. Then all are equal.
    fn rank(&mut self, bias: &ComptimeOption<RowValues<f32>>) -> bool {
        let layout = comptime![self.layout];
        let (last, mut nans) = (comptime![layout.experts as u32 - 1].runtime(), 0u32);
        #[unroll(layout.unrolls())]
        for place in 0..comptime![layout.per_lane()] {
            let mut biased = self.values[place];
            #[comptime]
            if let ComptimeOption::Some(bias) = bias {
                biased += bias.at(min(expert_at(place, layout), last) as usize);
            }
            nans |= u32::cast_from(is_nan(biased));
            self.keys[place] = key_of(biased);
        }
        let has_nan = group_max::<u32>(nans, comptime![layout.lanes]) != 0;
        #[unroll(layout.unrolls())]
        for place in 0..comptime![layout.per_lane()] {
            let key = select(has_nan, SIGN_BIT, self.keys[place]);
            self.keys[place] = select(expert_at(place, layout) <= last, key, EXCLUDED);
        }
        has_nan
    }

    /// The highest key among `count` experts from `first`, but for `skipped`, and the lowest id with it.
    fn best(&self, first: usize, count: usize, skipped: u32) -> (u32, u32) {
        let (layout, lanes) = (comptime![self.layout], comptime![self.layout.lanes]);
        let (mut key, mut id) = (EXCLUDED.runtime(), 0u32);
        #[unroll(layout.unrolls())]
        for place in 0..comptime![layout.per_lane()] {
            let expert = expert_at(place, layout);
            let is_within = expert >= first as u32 && expert < (first + count) as u32;
            let is_better = is_within && expert != skipped && self.keys[place] > key;
            key = select(is_better, self.keys[place], key);
            id = select(is_better, expert, id);
        }
        let top = group_max::<u32>(key, lanes);
        (top, !group_max::<u32>(select(key == top, !id, 0), lanes))
    }

    /// A group ranks by the sum of its best two, and ties go to the lower one.
    fn keep_best_groups(&mut self) {
        let (layout, groups) = (comptime![self.layout], comptime![self.layout.router.groups[0]]);
        let size = comptime![layout.experts / groups];
        let mut sums = Array::<u32>::new(groups);
        #[unroll(groups <= 8)]
        for group in 0..groups {
            let (first, id) = self.best(group * size, size.runtime(), u32::MAX.runtime());
            let (second, _) = self.best(group * size, size.runtime(), id);
            sums[group] =
                key_of(value_of(first) + select(second == EXCLUDED, 0.0, value_of(second)));
        }
        let mut kept = 0u32;
        #[unroll(groups <= 8)]
        for group in 0..groups {
            let mut ahead = 0usize;
            #[unroll(groups <= 8)]
            for other in 0..groups {
                let is_tied = sums[other] == sums[group] && other < group;
                ahead += usize::cast_from(sums[other] > sums[group] || is_tied);
            }
            kept |= u32::cast_from(ahead < comptime![layout.router.groups[1]]) << group as u32;
        }
        #[unroll(layout.unrolls())]
        for place in 0..comptime![layout.per_lane()] {
            let group = min(expert_at(place, layout) / size as u32, groups as u32 - 1);
            self.keys[place] = select((kept >> group) & 1 == 1, self.keys[place], EXCLUDED);
        }
    }

    /// The score of `expert`, which cannot be chosen again.
    fn take(&mut self, expert: u32) -> f32 {
        let layout = comptime![self.layout];
        let mut bits = 0u32;
        #[unroll(layout.unrolls())]
        for place in 0..comptime![layout.per_lane()] {
            let is_own = expert_at(place, layout) == expert;
            bits = select(is_own, u32::reinterpret(self.values[place]), bits);
            self.keys[place] = select(is_own, EXCLUDED, self.keys[place]);
        }
        from_bits(group_max::<u32>(bits, comptime![layout.lanes]))
    }
}
