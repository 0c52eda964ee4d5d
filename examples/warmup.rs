//! Fills the tuning cache for a model, and prints the plans.

use anyhow::{Context, Result};
use burn::tensor::DType;
use burn_fused_ops::{
    SamplerConfig, Tuning, WarmUpOptions, Workload, enable_kernel_cache, merge_tuning_caches,
    warm_up,
};
use clap::{Parser, ValueEnum};
use fused_ops_workspace::{
    cli::{exit, print_warnings, progress_bar},
    device::{Backend, Chosen},
    layer_shape::LayerShape,
};
use std::{io::Write, path::PathBuf, process::ExitCode};

/// Tunes the sampler, the mask and softmax for a vocabulary, and prints the chosen plans.
#[derive(Parser)]
#[command(name = "warmup")]
struct Flags {
    /// The width of the logits
    #[arg(long, value_name = "N", required_unless_present = "merge")]
    vocab: Option<usize>,
    /// Also warm up a layer of this width, in the proportions of Llama 3 8B
    #[arg(long, value_name = "N")]
    hidden: Option<u32>,
    /// Also warm up that layer's projections in FP8
    #[arg(long, requires = "hidden")]
    fp8: bool,
    /// The most sequences in a step
    #[arg(long, default_value_t = 64, value_name = "N")]
    max_batch: usize,
    /// The most tokens in a step [default: --max-batch]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Of the logits and the activations
    #[arg(long, default_value = "f32")]
    dtype: Float,
    /// Where to run [default: the best device present]
    #[arg(long)]
    device: Option<Backend>,
    /// Which plans to time
    #[arg(long, default_value = "missing")]
    mode: Mode,
    /// Time every legal plan, and not only the promising ones
    #[arg(long)]
    exhaustive: bool,
    /// The tuning cache [default: $FUSED_OPS_CACHE, or else the one in the user's cache folder]
    #[arg(long, value_name = "FILE")]
    cache: Option<PathBuf>,
    /// Instead of tuning, add these caches to --cache
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "cache", conflicts_with = "vocab")]
    merge: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Float {
    F32,
    F16,
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    /// Those that the cache lacks
    Missing,
    /// None
    CacheOnly,
    /// All
    Afresh,
}

fn main() -> ExitCode {
    exit(run(Flags::parse()))
}

fn run(flags: Flags) -> Result<()> {
    let Some(vocab) = flags.vocab else {
        let target = flags.cache.context("--merge needs --cache")?;
        return Ok(flags
            .merge
            .iter()
            .try_for_each(|source| merge_tuning_caches(&target, source))?);
    };
    // The report says if this failed.
    enable_kernel_cache(None).ok();
    let dtype = match flags.dtype {
        Float::F32 => DType::F32,
        Float::F16 => DType::F16,
        Float::Bf16 => DType::BF16,
    };
    let mut workload =
        Workload::new(dtype, flags.max_batch, flags.max_tokens.unwrap_or(flags.max_batch))
            .with_sampler(SamplerConfig::new(vocab, 1))
            .with_mask(vocab)
            .with_softmax(vocab, false);
    if let Some(hidden) = flags.hidden {
        workload = LayerShape::like_llama3(hidden as usize).describe(workload, flags.fp8);
    }
    let mut options = WarmUpOptions::default().with_tuning(match flags.mode {
        Mode::Missing => Tuning::Missing,
        Mode::CacheOnly => Tuning::CacheOnly,
        Mode::Afresh => Tuning::Afresh,
    });
    options.exhaustive = flags.exhaustive;
    options.cache = flags.cache;

    let chosen = Chosen::open(flags.device)?;
    let report = warm_up(&workload, &options, &chosen.device, progress_bar()?)?;
    print_warnings(&[&report]);
    Ok(writeln!(std::io::stdout(), "device: {chosen}\n{report}")?)
}
