//! Hopper's asynchronous instructions, as inline PTX: mbarriers, TMA copies and `wgmma`.

pub mod barrier;
pub mod copy;
pub mod pipeline;
pub mod tensor_map;
pub mod wgmma;
