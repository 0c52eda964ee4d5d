//! The counter-based generator: SplitMix64, whose n-th output needs no state. A seed is
//! scrambled into the start of its stream, so that neighbouring seeds are unrelated.

use cubecl::prelude::*;

const INCREMENT: u64 = 0x9E37_79B9_7F4A_7C15;
const FIRST_MULTIPLIER: u64 = 0xBF58_476D_1CE4_E5B9;
const SECOND_MULTIPLIER: u64 = 0x94D0_49BB_1331_11EB;

/// The places of the [`verification_bits`] in their stream.
pub const ACCEPTANCE: u32 = 0;
pub const REPLACEMENT: u32 = 1;

/// The random bits that draw the token of a seed's step.
pub fn random_bits(seed: u64, step: u32) -> u64 {
    output(stream_of(seed), step)
}

/// The bits that accept a step's draft, and those that replace it. The step's own bits start their
/// stream, so they are unrelated to those, which a drafter with the same seed has used.
pub fn verification_bits(seed: u64, step: u32) -> [u64; 2] {
    [ACCEPTANCE, REPLACEMENT].map(|number| output(random_bits(seed, step), number))
}

fn output(stream: u64, number: u32) -> u64 {
    scramble(stream.wrapping_add(INCREMENT.wrapping_mul(u64::from(number) + 1)))
}

pub fn stream_of(seed: u64) -> u64 {
    scramble(seed)
}

fn scramble(counter: u64) -> u64 {
    let mixed = (counter ^ counter >> 30).wrapping_mul(FIRST_MULTIPLIER);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(SECOND_MULTIPLIER);
    mixed ^ mixed >> 31
}

/// [`random_bits`] in a kernel, where arithmetic wraps by itself.
#[cube]
pub fn stream_bits(stream: u64, step: u32) -> u64 {
    let counter = stream + (step as u64 + 1) * INCREMENT;
    let mixed = (counter ^ counter >> 30) * FIRST_MULTIPLIER;
    let mixed = (mixed ^ mixed >> 27) * SECOND_MULTIPLIER;
    mixed ^ mixed >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seed_zero_gives_the_published_splitmix64_outputs() {
        let outputs = [0xE220_A839_7B1D_CDAF, 0x6E78_9E6A_A1B9_65F4, 0x06C4_5D18_8009_454F];
        assert_eq!([0, 1, 2].map(|step| random_bits(0, step)), outputs);
    }
}
