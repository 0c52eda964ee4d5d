//! From a head's online softmax to its result: the sink, the division and the log-sum-exp.

use super::score::INITIAL_MAX;
use crate::common::{
    math::exp,
    per_row::RowValues,
    variant::Variant,
    view::RowCoord,
    weight::{NEG_INFINITY_BITS, from_bits, gap},
};
use cubecl::prelude::*;

#[derive(CubeLaunch, CubeType)]
pub struct Finish {
    /// A logit for each head.
    sinks: ComptimeOption<RowValues<f32>>,
    /// `[token, head]`.
    log_sum_exps: ComptimeOption<Box<[f32]>>,
    pub heads: usize,
    #[cube(comptime)]
    _variant: Variant,
}

#[cube]
impl Finish {
    /// What a head's weighted sums are multiplied by. Their weights are relative to the score `maximum`,
    /// and add up to `total`. A unit that `records` also stores the log-sum-exp.
    pub fn factor(&mut self, coord: RowCoord, maximum: f32, total: f32, records: bool) -> f32 {
        let own = select(total == 0.0, INITIAL_MAX, maximum);
        let (mut top, mut share, mut whole) = (own, 1.0f32, total);
        #[comptime]
        if let ComptimeOption::Some(sinks) = &self.sinks {
            let sink = sinks.at(coord.head);
            top = max(own, sink);
            share = exp(-gap(own, top));
            whole = total * share + exp(-gap(sink, top));
        }
        #[comptime]
        if let ComptimeOption::Some(log_sum_exps) = &mut self.log_sum_exps {
            if records {
                log_sum_exps[coord.token * self.heads + coord.head] =
                    select(whole == 0.0, from_bits(NEG_INFINITY_BITS), top + whole.ln());
            }
        }
        // A head with no tokens gives zeros.
        share / select(whole == 0.0, 1.0, whole)
    }
}
