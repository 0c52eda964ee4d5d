//! Attention for many queries a sequence, on tensor cores, as FlashAttention does it.
//!
//! A *row* is one head of one token. A cube takes a tile of the rows that share a sequence and a KV
//! head, and runs their online softmax over blocks of keys. The weights are rounded to the queries'
//! dtype before they multiply the values.

mod hopper;
mod launch;
mod plan;
mod query_tile;
mod tiles;

pub use plan::{PrefillPlan, PrefillShape};
