//! Hopper's asynchronous instructions, as inline PTX: mbarriers, TMA copies and `wgmma`.

pub mod barrier;
pub mod copy;
pub mod wgmma;
