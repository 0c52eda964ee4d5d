//! Attention over a paged KV cache. `prefill` has the kernels for many queries a sequence. The rest is
//! decode attention, which takes a query token at a time, and is bound by reading the cache.
//!
//! A cube takes one KV range of a sequence, for one KV head and the query heads that share it (GQA,
//! or MQA). Each *lane group* of the cube holds those queries, and runs an online softmax over its
//! own tokens. It is a few lanes (`simt`) or a whole plane (`tensor_core`). The
//! lane groups merge in shared memory. A long sequence is split over cubes (split-K, as in
//! Flash-Decoding), and a second launch merges the splits. `latent` has the kernel for MLA's wide head.

mod combine;
mod finish;
mod geometry;
mod indexing;
mod kernel;
mod kv_range;
mod latent;
mod launch;
mod merge;
mod merge_splits;
mod paging;
mod plan;
mod prefetch;
mod prefill;
mod ranges;
mod row_softmax;
mod rows;
mod score;
mod search;
mod simt;
mod split;
mod tensor_core;

pub use combine::{Part, merge_parts};
pub use launch::Attention;
pub use paging::Context;
pub use plan::{AttentionPlan, MAX_HEAD_SIZE, MAX_HEADS};
pub use prefill::{PrefillPlan, PrefillShape};
