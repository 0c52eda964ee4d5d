//! The parts that ops share.

pub mod assembly;
pub mod cast;
pub mod fp8;
pub mod grid;
pub mod mma;
pub mod reduce;
pub mod rms;
pub mod variant;
pub mod weight;
pub mod widen;
