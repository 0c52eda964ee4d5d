//! A mixture of experts (MoE), around its two grouped GEMMs. A *choice* is one token at one of its
//! experts, and is a row of both.

mod combine;
mod route;
mod sort;

pub use combine::Combine;
pub use route::{MAX_CHOICES, MAX_EXPERTS, MAX_GROUPS, Route, Router};
pub use sort::{MAX_SORTED, sort};
