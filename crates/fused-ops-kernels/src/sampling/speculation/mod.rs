//! Speculative decoding: finding drafts, and verifying them.
//!
//! A row's *chain* is its drafts, and it has a *position* for each and one more. Verification is:
//!
//! 1. `fork_slots` copies the row's slot for each position, and adds the drafts before that to the copy.
//! 2. The selection takes every position as a row of its own, and draws its token.
//! 3. `accept_drafts` goes along each chain until a draft fails, and advances the row's own slot.

mod accept;
mod chains;
mod fork;
mod launch;
mod lookup;
mod residual;

pub use chains::{Drafts, MAX_DRAFTS, MAX_END_TOKENS};
pub use lookup::{MAX_NGRAM, look_up};
