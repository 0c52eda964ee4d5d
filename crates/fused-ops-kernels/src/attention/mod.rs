//! Attention of one query token a sequence, over a paged cache. It is bound by reading the cache.
//!
//! A cube takes part of a sequence for one key head, and the query heads that share it. A *stream*
//! holds those queries, and walks its own tokens with a running softmax. It is a few lanes or, over an
//! FP8 cache, a plane on the matrix units. The streams merge in shared memory, and the parts of a split
//! sequence in a second launch.

mod geometry;
mod kernel;
mod lanes;
mod launch;
mod matrix;
mod merge;
mod plan;
mod score;
mod walk;

pub use launch::Attention;
pub use plan::{AttentionPlan, MAX_HEAD_SIZE, MAX_HEADS};
