//! The parts that ops share.

pub mod grid;
pub mod narrow;
pub mod reduce;
pub mod weight;
