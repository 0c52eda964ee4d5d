//! A token's probability, once its row has a result.

use super::{batch::Row, rank::*, scratch::*, tally::to_weight};
use crate::common::weight::*;
use cubecl::prelude::*;

/// A token's share of the kept mass, or its logarithm. Every token of an invalid row has NaN.
#[cube]
pub fn probability(
    row: &Row,
    result: &RowResult,
    key: u32,
    token: u32,
    #[comptime] log: bool,
) -> f32 {
    let scale = result.scale(row);
    let kept = rank_of(key, token) >= result.pivot;
    let probability = if log {
        // Finite even when it overflows, so that -inf always means "not kept".
        let exponent =
            max(-gap(value_of(key), scale.maximum) * scale.inverse_temperature, f32::MIN);
        select(kept, exponent - to_weight(result.mass).ln(), from_bits(NEG_INFINITY_BITS))
    } else {
        select(kept, scale.weight(key) * (1.0 / to_weight(result.mass)), 0.0)
    };
    select(result.status == INVALID, from_bits(NAN_BITS), probability)
}
