//! Scalar instructions that read or set SCC or `exec`, or hold a 16-bit constant.

use super::{
    Decoded, Site,
    arithmetic::{signed_field, unsigned_field},
    on_wave,
};
use crate::{
    disassembly::Statement,
    operand::{EXEC, Operand, Place},
    value::Value,
};
use anyhow::Result;

pub fn decode(statement: &mut Statement<'_>, _: Site<'_>) -> Decoded {
    let Some(name) = statement.mnemonic.strip_prefix("s_") else { return Ok(None) };
    if let Some((stem, width @ ("32" | "64"))) = name.rsplit_once("_b") {
        let decoded = if width == "32" {
            bitwise::<u32>(stem, statement)
        } else {
            bitwise::<u64>(stem, statement)
        };
        return decoded;
    }
    match name {
        "movk_i32" => with_constant(statement, |_, constant, scc| (constant, scc)),
        "addk_i32" | "addk_co_i32" => {
            with_constant(statement, |a, constant, _| a.overflowing_add(constant))
        }
        "mulk_i32" => with_constant(statement, |a, constant, scc| (a.wrapping_mul(constant), scc)),

        "add_i32" | "add_co_i32" => binary(statement, |a: i32, b: i32, _| a.overflowing_add(b)),
        "sub_i32" | "sub_co_i32" => binary(statement, |a: i32, b: i32, _| a.overflowing_sub(b)),
        "add_u32" | "add_co_u32" => binary(statement, |a: u32, b: u32, _| a.overflowing_add(b)),
        "sub_u32" | "sub_co_u32" => binary(statement, |a: u32, b: u32, _| a.overflowing_sub(b)),
        "addc_u32" | "add_co_ci_u32" => binary(statement, u32::carrying_add),
        "subb_u32" | "sub_co_ci_u32" => binary(statement, u32::borrowing_sub),
        "lshl1_add_u32" => shift_and_add(statement, 1),
        "lshl2_add_u32" => shift_and_add(statement, 2),
        "lshl3_add_u32" => shift_and_add(statement, 3),
        "lshl4_add_u32" => shift_and_add(statement, 4),

        "min_u32" => binary(statement, |a: u32, b: u32, _| (a.min(b), a < b)),
        "max_u32" => binary(statement, |a: u32, b: u32, _| (a.max(b), a >= b)),
        "min_i32" => binary(statement, |a: i32, b: i32, _| (a.min(b), a < b)),
        "ashr_i32" => binary(statement, |a: i32, by: u32, _| nonzero(a.wrapping_shr(by))),
        "max_i32" => binary(statement, |a: i32, b: i32, _| (a.max(b), a >= b)),
        "abs_i32" => unary(statement, |a: i32| a.wrapping_abs()),

        "bfe_u32" => binary(statement, |a: u32, field: u32, _| {
            nonzero(unsigned_field(a, field, field >> 16 & 127))
        }),
        "bfe_i32" => binary(statement, |a: i32, field: u32, _| {
            nonzero(signed_field(a, field, field >> 16 & 127))
        }),
        _ => Ok(None),
    }
}

/// Those that come in 32 and in 64 bits.
fn bitwise<T: Value>(stem: &str, statement: &mut Statement<'_>) -> Decoded {
    let (operator, saves_exec) =
        stem.strip_suffix("_saveexec").map_or((stem, false), |operator| (operator, true));
    let combine: fn(u64, u64) -> u64 = match operator {
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        "xor" => |a, b| a ^ b,
        "nor" => |a, b| !(a | b),
        "andn2" | "and_not1" => |a, b| a & !b,
        "orn2" | "or_not1" => |a, b| a | !b,

        "not" => return unary(statement, |a: T| T::from_raw(!a.raw())),
        "bcnt1_i32" => return unary(statement, |a: T| a.raw().count_ones()),
        "cselect" => return binary(statement, |a: T, b: T, scc| (if scc { a } else { b }, scc)),
        "lshl" => {
            return binary(statement, |a: T, by: u32, _| {
                nonzero(T::from_raw(a.raw() << (by % T::BITS)))
            });
        }
        "lshr" => {
            return binary(statement, |a: T, by: u32, _| {
                nonzero(T::from_raw(a.raw() >> (by % T::BITS)))
            });
        }
        "ashr" => {
            return binary(statement, |a: T, by: u32, _| {
                let spare = u64::BITS - T::BITS;
                nonzero(T::from_raw(((a.raw() << spare) as i64 >> (spare + by % T::BITS)) as u64))
            });
        }
        "bitcmp0" | "bitcmp1" => {
            let ([value, bit], wanted) = (statement.operands()?, u64::from(stem == "bitcmp1"));
            return on_wave(move |wave| {
                wave.scc = wave.scalar::<T>(&value).raw() >> (wave.scalar::<u32>(&bit) % T::BITS)
                    & 1
                    == wanted
            });
        }
        "bitset1" => {
            statement.operands.insert(0, statement.operands[0]);
            return binary(statement, |a: T, bit: u32, scc| {
                (T::from_raw(a.raw() | 1 << (bit % T::BITS)), scc)
            });
        }
        _ => return Ok(None),
    };
    let combine = move |a: T, b: T| nonzero(T::from_raw(combine(a.raw(), b.raw())));
    if !saves_exec {
        return binary(statement, move |a, b, _| combine(a, b));
    }
    let ([saved, source], exec) = (statement.operands()?, Operand::new(Place::Scalar(EXEC), 2));
    on_wave(move |wave| {
        let before: T = wave.scalar(&exec);
        let after;
        (after, wave.scc) = combine(wave.scalar(&source), before);
        wave.write_scalar(&exec, after);
        wave.write_scalar(&saved, before);
    })
}

fn nonzero<T: Value>(result: T) -> (T, bool) {
    (result, result.raw() != 0)
}

/// SCC says whether the result is not 0.
fn unary<A: Value, R: Value>(statement: &mut Statement<'_>, function: fn(A) -> R) -> Decoded {
    statement.operands.push(Operand::new(Place::Nowhere, 1));
    binary(statement, move |a: A, _: u32, _| nonzero(function(a)))
}

/// `function` also takes SCC, and gives its new value.
fn binary<A: Value, B: Value, R: Value>(
    statement: &Statement<'_>,
    function: impl Fn(A, B, bool) -> (R, bool) + Send + Sync + 'static,
) -> Decoded {
    let [destination, first, second] = statement.operands()?;
    on_wave(move |wave| {
        let result;
        (result, wave.scc) = function(wave.scalar(&first), wave.scalar(&second), wave.scc);
        wave.write_scalar(&destination, result);
    })
}

fn shift_and_add(statement: &Statement<'_>, by: u32) -> Decoded {
    binary(statement, move |a: u32, b: u32, _| {
        let exact = (u64::from(a) << by) + u64::from(b);
        (exact as u32, exact >> 32 != 0)
    })
}

/// Its destination is also its first source.
fn with_constant(
    statement: &mut Statement<'_>,
    function: fn(i32, i32, bool) -> (i32, bool),
) -> Decoded {
    let [register, constant] = statement.operands()?;
    statement.operands = vec![register, register, signed_constant(constant)?];
    binary(statement, function)
}

/// These print without their sign.
pub fn signed_constant(constant: Operand) -> Result<Operand> {
    Ok(Operand::new(Place::Integer((constant.integer()? as i16).into()), 1))
}
