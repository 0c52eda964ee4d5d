//! OCP e4m3fn, by its definition and a search.

/// The value of a byte.
pub fn decode(code: u8) -> f64 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let magnitude = match exponent {
        _ if code & 0x7F == 0x7F => f64::NAN,
        0 => mantissa * 2f64.powi(-6),
        _ => (1.0 + mantissa) * 2f64.powi(exponent - 7),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The nearest finite value's byte, and the even one of a tie. NaN gives 0x7F.
pub fn encode(value: f64) -> u8 {
    if value.is_nan() {
        return 0x7F;
    }
    let distance = |code: &u8| (decode(*code) - value.abs().min(1e3)).abs();
    let nearest = (0..0x7F).min_by(|left, right| {
        distance(left).total_cmp(&distance(right)).then((left % 2).cmp(&(right % 2)))
    });
    nearest.unwrap_or_default() | if value.is_sign_negative() { 0x80 } else { 0 }
}

/// `code`, with either NaN as [`encode`] gives it.
pub fn with_one_nan(code: u8) -> u8 {
    if code == 0xFF { 0x7F } else { code }
}

/// The 126 ties between adjacent finite magnitudes, in rising order. Each is exact in f32.
pub fn midpoints() -> impl Iterator<Item = f32> {
    (0..0x7E).map(|code| ((decode(code) + decode(code + 1)) / 2.0) as f32)
}
