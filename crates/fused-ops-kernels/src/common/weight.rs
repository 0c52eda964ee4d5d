//! A logit's unnormalised probability. Special values are made and tested as bits, which no
//! shader compiler folds away.

use super::math::exp;
use cubecl::prelude::*;

pub const SIGN_BIT: u32 = 0x8000_0000;
pub const INFINITY_BITS: u32 = 0x7F80_0000;
pub const NEG_INFINITY_BITS: u32 = SIGN_BIT | INFINITY_BITS;
pub const NAN_BITS: u32 = 0x7FC0_0000;

#[cube]
pub fn from_bits(bits: u32) -> f32 {
    f32::reinterpret(bits)
}

#[cube]
pub fn is_zero(value: f32) -> bool {
    u32::reinterpret(value) << 1 == 0
}

/// `1 / temperature`, kept finite and non-zero so that every temperature is safe.
#[cube]
pub fn inverse_temperature(temperature: f32) -> f32 {
    select(temperature < f32::MIN_POSITIVE, f32::MAX, max(1.0 / temperature, f32::MIN_POSITIVE))
}

/// How far `value` lies below `maximum`. The gap between equal infinities is 0.
#[cube]
pub fn gap(value: f32, maximum: f32) -> f32 {
    select(value == maximum, 0.0, maximum - value)
}

/// `exp((value - maximum) / temperature)`.
#[cube]
pub fn weight(value: f32, maximum: f32, inverse_temperature: f32) -> f32 {
    weight_at(gap(value, maximum), inverse_temperature)
}

#[cube]
pub fn weight_at(gap: f32, inverse_temperature: f32) -> f32 {
    exp(-gap * inverse_temperature)
}
