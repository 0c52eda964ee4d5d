//! The top-k/top-p mask, the sampler and speculation. All are built on `selection`, and that on `slots`.

mod mask;
mod sampler;
mod selection;
mod slots;
mod speculation;

pub use mask::Mask;
pub use sampler::{Logprobs, Step};
pub use selection::{Cause, DrawBuffers, MAX_TOP_N, MAX_VOCAB, SelectionPlan, TopBuffers};
pub use slots::{Layout, Progress, Settings, SlotMap, State, random_bits, verification_bits};
pub use speculation::{Drafts, MAX_DRAFTS, MAX_END_TOKENS, MAX_NGRAM, look_up};
