//! Integer and bit arithmetic that sets no SCC. RDNA has other names for some of it.

use super::{Decoded, Site, floats, lanewise::Lanewise, on_wave};
use crate::{disassembly::Statement, operand::Operand, value::Value};
use std::array::from_fn;

pub fn decode(statement: &mut Statement<'_>, site: Site<'_>) -> Decoded {
    let prefixes = ["v_dual_", "v_s_", "v_", "s_"];
    let Some(name) = prefixes.iter().find_map(|prefix| statement.mnemonic.strip_prefix(prefix))
    else {
        return Ok(None);
    };
    let saturates =
        name.ends_with("32") && !name.ends_with("f32") && statement.take("clamp").is_some();
    let op = Lanewise { statement, chip: site.chip };
    match name {
        "add_u32" | "add_nc_u32" if saturates => op.binary(u32::saturating_add),
        "sub_u32" | "sub_nc_u32" if saturates => op.binary(u32::saturating_sub),
        "subrev_u32" | "subrev_nc_u32" if saturates => {
            op.binary(|a: u32, b: u32| b.saturating_sub(a))
        }
        _ if saturates => Ok(None),

        "mov_b32" | "accvgpr_read_b32" | "accvgpr_write_b32" => op.unary(|a: u32| a),
        "mov_b64" => op.unary(|a: u64| a),
        "bcnt_u32_b32" => op.binary(|a: u32, b: u32| a.count_ones().wrapping_add(b)),
        "cndmask_b32" => op.select::<u32>(),

        "add_u32" | "add_nc_u32" => op.binary(u32::wrapping_add),
        "sub_u32" | "sub_nc_u32" => op.binary(u32::wrapping_sub),
        "subrev_u32" | "subrev_nc_u32" => op.binary(|a: u32, b: u32| b.wrapping_sub(a)),
        "sub_u16" | "sub_nc_u16" => op.binary(u16::wrapping_sub),
        "add_nc_u64" => op.binary(u64::wrapping_add),
        "sub_nc_u64" => op.binary(u64::wrapping_sub),
        "add3_u32" => op.ternary(|a: u32, b: u32, c: u32| a.wrapping_add(b).wrapping_add(c)),
        "add_co_u32" | "addc_co_u32" | "add_co_ci_u32" => {
            with_carry(op.statement, |a, b, carry| a + b + carry)
        }
        "sub_co_u32" | "subb_co_u32" | "sub_co_ci_u32" => {
            with_carry(op.statement, |a, b, borrow| a - b - borrow)
        }
        "subrev_co_u32" | "subbrev_co_u32" | "subrev_co_ci_u32" => {
            with_carry(op.statement, |a, b, borrow| b - a - borrow)
        }

        "mul_lo_u32" | "mul_i32" => op.binary(u32::wrapping_mul),
        "mul_lo_u16" => op.binary(u16::wrapping_mul),
        "mul_u64" => op.binary(u64::wrapping_mul),
        "mul_hi_u32" => op.binary(|a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32),
        "mul_u32_u24" => op.binary(|a: u32, b: u32| product_u24(a, b) as u32),
        "mad_u32_u24" => {
            op.ternary(|a: u32, b: u32, c: u32| (product_u24(a, b) as u32).wrapping_add(c))
        }
        "mad_i32_i24" => op.ternary(|a: i32, b: i32, c: i32| product_i24(a, b).wrapping_add(c)),
        "mad_u64_u32" | "mad_co_u64_u32" => wide_multiply_add(op.statement),

        "min_u32" => op.binary(u32::min),
        "max_u32" => op.binary(u32::max),
        "min_u16" => op.binary(u16::min),
        "min_i32" => op.binary(i32::min),
        "max_i32" => op.binary(i32::max),
        "min3_u32" => op.ternary(|a: u32, b, c| a.min(b).min(c)),
        "max3_u32" => op.ternary(|a: u32, b, c| a.max(b).max(c)),
        "max3_i32" => op.ternary(|a: i32, b, c| a.max(b).max(c)),
        "med3_u32" => op.ternary(median::<u32>),
        "med3_i32" => op.ternary(median::<i32>),
        "minmax_u32" => op.ternary(|a: u32, b, c| a.min(b).max(c)),
        "minmax_i32" => op.ternary(|a: i32, b, c| a.min(b).max(c)),
        "maxmin_i32" => op.ternary(|a: i32, b, c| a.max(b).min(c)),
        "maxmin_u32" => op.ternary(|a: u32, b, c| a.max(b).min(c)),

        "not_b32" => op.unary(|a: u32| !a),
        "and_b32" => op.binary(|a: u32, b: u32| a & b),
        "or_b32" => op.binary(|a: u32, b: u32| a | b),
        "xor_b32" => op.binary(|a: u32, b: u32| a ^ b),
        "or3_b32" => op.ternary(|a: u32, b: u32, c: u32| a | b | c),
        "xor3_b32" => op.ternary(|a: u32, b: u32, c: u32| a ^ b ^ c),
        "and_or_b32" => op.ternary(|a: u32, b: u32, c: u32| a & b | c),
        "xad_u32" => op.ternary(|a: u32, b: u32, c: u32| (a ^ b).wrapping_add(c)),
        "bitop3_b32" | "bitop3_b16" => {
            let table = op.statement.take_integer("bitop3")?.unwrap_or(0) as u8;
            match name {
                "bitop3_b32" => op.ternary(move |a, b, c| by_truth_table(table, [a, b, c])),
                _ => op.ternary(move |a: u16, b: u16, c: u16| {
                    by_truth_table(table, [a, b, c].map(u32::from)) as u16
                }),
            }
        }
        "bfi_b32" => op.ternary(|mask: u32, b: u32, c: u32| mask & b | !mask & c),

        "lshlrev_b32" => op.binary(|by: u32, a: u32| a.wrapping_shl(by)),
        "lshrrev_b32" => op.binary(|by: u32, a: u32| a.wrapping_shr(by)),
        "ashrrev_i32" => op.binary(|by: u32, a: i32| a.wrapping_shr(by)),
        "lshlrev_b64" => op.binary(|by: u32, a: u64| a.wrapping_shl(by)),
        "lshrrev_b64" => op.binary(|by: u32, a: u64| a.wrapping_shr(by)),
        "lshlrev_b16" => op.binary(|by: u16, a: u16| a.wrapping_shl(by.into())),
        "lshrrev_b16" => op.binary(|by: u16, a: u16| a.wrapping_shr(by.into())),
        "lshl_add_u32" => op.ternary(|a: u32, by: u32, c: u32| a.wrapping_shl(by).wrapping_add(c)),
        "lshl_add_u64" => op.ternary(|a: u64, by: u32, c: u64| (a << (by & 7)).wrapping_add(c)),
        "add_lshl_u32" => op.ternary(|a: u32, b: u32, by: u32| a.wrapping_add(b).wrapping_shl(by)),
        "lshl_or_b32" => op.ternary(|a: u32, by: u32, c: u32| a.wrapping_shl(by) | c),
        "alignbit_b32" => {
            op.ternary(|high: u32, low: u32, by: u32| (pair(high, low) >> (by & 31)) as u32)
        }
        "bfe_u32" => {
            op.ternary(|a: u32, offset: u32, width: u32| unsigned_field(a, offset, width & 31))
        }
        "bfe_i32" => {
            op.ternary(|a: i32, offset: u32, width: u32| signed_field(a, offset, width & 31))
        }
        "perm_b32" => op.ternary(permute),
        "pack_b32_f16" => op.binary(|low: u16, high: u16| u32::from(high) << 16 | u32::from(low)),

        "bfrev_b32" | "brev_b32" => op.unary(u32::reverse_bits),
        "ffbl_b32" | "ctz_i32_b32" => {
            op.unary(|a: u32| if a == 0 { u32::MAX } else { a.trailing_zeros() })
        }
        "ffbh_u32" | "flbit_i32_b32" | "clz_i32_u32" => {
            op.unary(|a: u32| if a == 0 { u32::MAX } else { a.leading_zeros() })
        }
        _ => floats::decode(name, op),
    }
}

fn pair(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// Each bit of the result is one of `table`, whose index has the first source's bit at the top.
fn by_truth_table(table: u8, [a, b, c]: [u32; 3]) -> u32 {
    let matching = |source: u32, bit: u8| if bit == 0 { !source } else { source };
    let row = |index: u8| matching(a, index & 4) & matching(b, index & 2) & matching(c, index & 1);
    (0..8).filter(|index| table >> index & 1 == 1).fold(0, |result, index| result | row(index))
}

fn product_u24(a: u32, b: u32) -> u64 {
    u64::from(a & 0xFF_FFFF) * u64::from(b & 0xFF_FFFF)
}

fn product_i24(a: i32, b: i32) -> i32 {
    (a << 8 >> 8).wrapping_mul(b << 8 >> 8)
}

fn median<T: Value + Ord>(a: T, b: T, c: T) -> T {
    c.clamp(a.min(b), a.max(b))
}

pub fn unsigned_field(value: u32, offset: u32, width: u32) -> u32 {
    value.wrapping_shr(offset) & !u32::MAX.unbounded_shl(width)
}

pub fn signed_field(value: i32, offset: u32, width: u32) -> i32 {
    let spare = 32 - width.min(32);
    value.wrapping_shr(offset).unbounded_shl(spare).unbounded_shr(spare)
}

/// Each byte of `selectors` picks one of the eight, or the sign of a 16-bit half, or 0 or 255.
fn permute(high: u32, low: u32, selectors: u32) -> u32 {
    let bytes = pair(high, low).to_le_bytes();
    u32::from_le_bytes(selectors.to_le_bytes().map(|selector| match usize::from(selector) {
        byte @ 0..8 => bytes[byte],
        half @ 8..12 => (bytes[2 * (half - 8) + 1].cast_signed() >> 7).cast_unsigned(),
        12 => 0,
        _ => 0xFF,
    }))
}

/// A lane carries, or borrows, if its exact result is outside 32 bits.
fn with_carry(
    statement: &mut Statement<'_>,
    exact: impl Fn(i64, i64, i64) -> i64 + Send + Sync + 'static,
) -> Decoded {
    if statement.operands.len() == 4 {
        statement.operands.push(Operand::parse("null")?);
    }
    let [destination, carry_out, first, second, carry_in] = statement.operands()?;
    on_wave(move |wave| {
        let ([first, second], carries) =
            ([first, second].map(|source| wave.read::<u32>(&source)), wave.read_mask(&carry_in));
        let results: [i64; 64] = from_fn(|lane| {
            exact(first[lane].into(), second[lane].into(), (carries >> lane & 1).cast_signed())
        });
        let carries =
            wave.active().fold(0, |mask, lane| mask | u64::from(results[lane] >> 32 != 0) << lane);
        wave.write(&destination, &results.map(|result| result as u32));
        wave.write_mask(&carry_out, carries);
    })
}

fn wide_multiply_add(statement: &Statement<'_>) -> Decoded {
    let [destination, carry_out, first, second, addend] = statement.operands()?;
    on_wave(move |wave| {
        let ([first, second], addend) =
            ([first, second].map(|source| wave.read::<u32>(&source)), wave.read::<u64>(&addend));
        let sums: [u64; 64] = from_fn(|lane| {
            (u64::from(first[lane]) * u64::from(second[lane])).wrapping_add(addend[lane])
        });
        let carries =
            wave.active().fold(0, |mask, lane| mask | u64::from(sums[lane] < addend[lane]) << lane);
        wave.write(&destination, &sums);
        wave.write_mask(&carry_out, carries);
    })
}
