//! Llama, Mistral, Qwen 2 and 3, Gemma 3 and DeepSeek V3, from Hugging Face checkpoints, on [`burn_fused_ops`].
//!
//! - [`ModelFiles`] is a folder, or with the `hub` feature a model on the Hugging Face Hub.
//! - [`Model`] loads from it, in the checkpoint's dtype or in FP8. It is also a Burn module that trains.
//! - [`Generator`] serves it, with continuous batching and a step that is one graph.
//! - With the `text` feature, `Tokenizer` goes between messages and token ids.
//!
//! ```
//! use burn::tensor::Device;
//! use burn_fused_models::{Generator, Model, ModelFiles};
//!
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/models/qwen3");
//! let model = Model::load(&ModelFiles::open(folder)?, &Device::flex())?;
//! let mut generator = Generator::new(model)?;
//! assert_eq!(generator.generate(&[5, 6, 7], 4)?.len(), 4);
//! # Ok::<(), burn_fused_models::Error>(())
//! ```

// A module imports only from those above it.
mod error;

mod files;

mod config;

mod architectures;

mod generation;

mod model;

mod generator;

#[cfg(feature = "text")]
mod text;

pub use burn_fused_ops as ops;
pub use config::{Attention, ExpertsConfig, LatentConfig, ModelConfig};
pub use error::Error;
pub use files::ModelFiles;
pub use generation::GenerationConfig;
pub use generator::{Drafter, Event, Finish, Generator, GeneratorOptions, Job, JobId};
pub use model::{
    Block, LatentAttention, LoadOptions, LoadProgress, Mlp, Model, PAGE_SIZE, SparseMlp,
};
#[cfg(feature = "text")]
pub use text::{Message, TextStream, Tokenizer};
