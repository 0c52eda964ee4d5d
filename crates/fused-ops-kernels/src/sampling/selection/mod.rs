//! Finds which tokens of a row top-k, top-p and min-p keep, and draws one, without sorting the row.
//! The mask and the sampler both run these launches:
//!
//! 1. `scan` reads the logits once, and summarises each fixed chunk of 32 tokens.
//! 2. `filter_candidates` takes a threshold from the summaries, below which no token can be kept.
//!    The few tokens above it are sorted in shared memory, which finishes most rows. If they are
//!    too many, the row is *wide*, and it stores a histogram of the row instead.
//! 3. `radix_select` searches the wide rows for their pivot, starting from that histogram.
//!
//! For logprobs, the first two can also take each row *unmodified*, as its plain softmax. That shares
//! the read of the logits, and has a cube of its own beside the row's.
//!
//! Floats are summed only within a chunk, in a fixed order, and every other sum is an integer.
//! Which path a row takes depends on the row alone. So no plan changes a result.

pub(crate) mod batch;
pub(crate) mod candidates;
pub(crate) mod chunk;
pub(crate) mod finish;
pub(crate) mod histogram;
pub(crate) mod pipeline;
pub(crate) mod probability;
pub(crate) mod rank;
pub(crate) mod scratch;
pub(crate) mod search;
pub(crate) mod tally;
pub(crate) mod threshold;
pub(crate) mod top;
pub(crate) mod window;

mod adjust;
mod binning;
mod filter;
mod geometry;
mod plan;
mod radix_select;
mod scan;
mod settings;

pub use finish::{Cause, DrawBuffers};
pub use plan::SelectionPlan;
pub use rank::MAX_VOCAB;
pub use top::{MAX_TOP_N, TopBuffers};
