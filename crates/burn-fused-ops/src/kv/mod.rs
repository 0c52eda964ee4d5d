//! Keys and values kept on the device.

mod cache;
mod fp8;
mod stores;

pub use cache::{KvCache, KvCacheConfig};
pub use fp8::{Downcast, Fp8Buffer, downcast_fp8};
