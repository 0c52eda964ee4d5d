//! The command line.

use burn::tensor::DType;
use burn_fused_ops::Request;
use clap::{Parser, ValueEnum, value_parser};
use fused_ops_workspace::cli::SamplingFlags;
use std::{num::NonZeroUsize, path::PathBuf};

/// Streams a model's answers to stdout. Sampling settings that are left out are the model's.
#[derive(Parser)]
#[command(name = "generate")]
pub struct Flags {
    /// The user's message. Repeat it for a batch, whose answers are printed in turn, a blank line apart
    #[arg(
        long,
        default_value = "What is the capital of France?",
        allow_hyphen_values = true,
        group = "input"
    )]
    pub prompt: Vec<String>,
    /// A UTF-8 file with a prompt on each line. Each answer is printed as a line of JSON
    #[arg(long, value_name = "FILE", group = "input")]
    pub prompts: Option<PathBuf>,
    /// Answer each line of stdin, as the turns of one chat
    #[arg(long, group = "input", conflicts_with = "raw")]
    pub chat: bool,
    /// Instead of answering, print the model's perplexity on this UTF-8 text
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompts", "chat"])]
    pub perplexity: Option<PathBuf>,
    /// A system prompt
    #[arg(long, allow_hyphen_values = true, conflicts_with = "raw")]
    pub system: Option<String>,
    /// Continue each prompt as it is, with no chat template [default: if the model has none]
    #[arg(long)]
    pub raw: bool,
    /// A Hugging Face id, downloaded on first use, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: PathBuf,
    /// Stop an answer after this many tokens
    #[arg(long, default_value_t = 128)]
    pub max_tokens: usize,
    /// The most tokens of a prompt and its answer [default: what they need, or 8192 in a chat]
    #[arg(long, value_name = "TOKENS")]
    pub context: Option<NonZeroUsize>,
    /// The most prompts that run at once
    #[arg(long, default_value = "64", value_name = "ROWS")]
    pub batch: NonZeroUsize,
    #[command(flatten)]
    pub sampling: SamplingFlags,
    /// Above 1, discourages the tokens of the prompt and the answer
    #[arg(long)]
    pub repetition_penalty: Option<f32>,
    /// Where tokens are drawn
    #[arg(long, default_value = "device")]
    pub sampler: Placement,
    /// Run each step op by op, and not as a graph
    #[arg(long)]
    pub eager: bool,
    /// Speculate, with a smaller model of the same vocabulary: a Hugging Face id, or a folder
    #[arg(long, value_name = "MODEL", group = "drafter", conflicts_with = "perplexity")]
    pub draft: Option<PathBuf>,
    /// Speculate, with n-grams of the prompt and the answer
    #[arg(long, group = "drafter", conflicts_with = "perplexity")]
    pub lookup: bool,
    /// The tokens that a step guesses for each prompt
    #[arg(long, default_value_t = 4, requires = "drafter", value_parser = value_parser!(u8).range(1..=15))]
    pub drafts: u8,
    /// Give a prompt the same logits, bit for bit, in any batch and with any drafts. This is slower
    #[arg(long, conflicts_with = "perplexity")]
    pub batch_invariant: bool,
    /// Of the weights and the cache [default: the checkpoint's, or f32 if the device lacks that]
    #[arg(long)]
    pub dtype: Option<Float>,
    /// Quantise the layers' projections to FP8 at load. Those that are FP8 already run so anyway
    #[arg(long)]
    pub fp8: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Placement {
    Device,
    Host,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl From<Float> for DType {
    fn from(float: Float) -> Self {
        match float {
            Float::F32 => Self::F32,
            Float::F16 => Self::F16,
            Float::Bf16 => Self::BF16,
        }
    }
}

impl Flags {
    /// The model's own request, with what the flags change.
    pub fn request(&self, own: Request) -> Result<Request, burn_fused_ops::Error> {
        let mut request = self.sampling.over(own);
        request.repetition_penalty = self.repetition_penalty.unwrap_or(request.repetition_penalty);
        request.validate().map(|()| request)
    }
}
