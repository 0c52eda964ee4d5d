//! Answers a prompt with a Llama model, sampling on the device.

mod chat;
mod config;
mod files;
mod linear;
mod model;
mod perplexity;
mod weights;

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::{DType, Int, Tensor, TensorData};
use burn_fused_ops::{Sampler, SamplerConfig, WarmUpOptions, Workload, enable_kernel_cache};
use chat::Chat;
use clap::{Parser, ValueEnum};
use config::Config;
use files::ModelFiles;
use fused_ops_workspace::{
    cli::{SamplingFlags, exit, warm_up},
    device::{Backend, Chosen},
};
use model::Llama;
use std::{io::Write, path::PathBuf, process::ExitCode, time::Instant};
use weights::Weights;

/// Streams a Llama model's answer to stdout.
#[derive(Parser)]
#[command(name = "generate")]
struct Flags {
    /// The user's message
    #[arg(long, default_value = "What is the capital of France?", allow_hyphen_values = true)]
    prompt: String,
    /// A Hugging Face id, downloaded on first use, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Stop after this many tokens
    #[arg(long, default_value_t = 128)]
    max_tokens: usize,
    #[command(flatten)]
    sampling: SamplingFlags,
    /// Above 1, discourages the tokens of the prompt and the answer
    #[arg(long, default_value_t = 1.0)]
    repetition_penalty: f32,
    /// Where tokens are drawn
    #[arg(long, default_value = "device")]
    sampler: Placement,
    /// Quantise the layers' projections to FP8 at load. Those that are FP8 already run so anyway
    #[arg(long)]
    fp8: bool,
    /// Instead of answering, print the model's perplexity on this UTF-8 text
    #[arg(long, value_name = "FILE")]
    perplexity: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Placement {
    Device,
    Host,
}

fn main() -> ExitCode {
    exit(run(&Flags::parse()))
}

fn run(flags: &Flags) -> Result<()> {
    let request = flags.sampling.request().with_repetition_penalty(flags.repetition_penalty);
    request.validate()?;
    let files = ModelFiles::open(&flags.model)?;
    let config = Config::read(&files)?;
    let chat = Chat::read(&files)?;

    let prompt = match &flags.perplexity {
        Some(text) => perplexity::tokens(text, &chat)?,
        None => chat.encode(&flags.prompt)?,
    };
    let (context, vocab) = (config.max_position_embeddings, config.vocab_size);
    ensure!(
        prompt.len() < context,
        "the prompt has {} tokens, and the model's context is {context}",
        prompt.len()
    );
    ensure!(
        prompt.iter().all(|&token| (token as usize) < vocab),
        "the tokenizer has more than the model's {vocab} tokens"
    );
    let max_tokens = flags.max_tokens.min(context - prompt.len());
    let checkpoint = weights::open(&files)?;

    // Without it, kernels are compiled again at each start.
    enable_kernel_cache(None).ok();
    let chosen = Chosen::open(flags.sampling.device)?;
    let device = &chosen.device;
    let weights = Weights { checkpoint, device, fp8: flags.fp8 };
    let mut model = Llama::load(&config, &weights, prompt.len() + max_tokens)?;
    eprintln!("device: {chosen}");
    if chosen.backend == Backend::Flex && flags.sampling.device.is_none() {
        eprintln!(
            "no GPU was found: for one, build with `--features cuda` (NVIDIA) or `--features rocm` (AMD)"
        );
    }
    if flags.perplexity.is_some() {
        let perplexity = perplexity::measure(&mut model, &prompt, device)?;
        return Ok(writeln!(
            std::io::stdout(),
            "perplexity {perplexity:.3} over {} tokens",
            prompt.len()
        )?);
    }
    let stages = SamplerConfig::new(vocab, 1).with_history(prompt.len() + max_tokens);
    let stages = stages.with_on_host(flags.sampler == Placement::Host);
    let workload = Workload::new(DType::F32, 1, prompt.len()).with_sampler(stages);
    let workload = config.layer_shape().describe(workload, model.is_fp8());
    warm_up(&workload, &WarmUpOptions::default(), device)?;
    model.rehearse(device)?;
    let mut sampler = Sampler::new(stages, device)?;
    sampler.set_request(0, &request.with_prompt(prompt.clone()))?;

    let mut input = Tensor::<1, Int>::from_data(
        TensorData::new(prompt.clone(), [prompt.len()]),
        (device, DType::I32),
    );
    let mut text = chat.tokenizer.decode_stream(true);
    let mut stdout = std::io::stdout().lock();
    let mut times = vec![Instant::now()];
    for _ in 0..max_tokens {
        let sampled = sampler.sample(model.forward(input, 1));
        input = sampled.tokens.clone();
        let read: Vec<u32> =
            Tensor::cat(vec![sampled.tokens, sampled.flagged], 0).try_into_vec_as()?;
        times.push(Instant::now());
        let [token, flagged] = read.try_into().ok().context("one row gives one token")?;
        ensure!(flagged == 0, "the model gave NaN logits");
        if config.ends_at(token) || chat.ends_at(token) {
            break;
        }
        write!(
            stdout,
            "{}",
            text.step(token).map_err(|error| anyhow!(error))?.unwrap_or_default()
        )?;
        stdout.flush()?;
    }
    writeln!(stdout)?;
    report_speed(&times);
    Ok(())
}

/// `times` are the start, and then when each token arrived.
fn report_speed(times: &[Instant]) {
    let [start, first, ..] = *times else { return };
    let (tokens, last) = (times.len() - 1, times[times.len() - 1]);
    // The first token also pays for the prompt, so the rate leaves it out when it can.
    let rate = match tokens {
        1 => 1.0 / (last - start).as_secs_f64(),
        _ => (tokens - 1) as f64 / (last - first).as_secs_f64(),
    };
    eprintln!(
        "{tokens} tokens, the first after {:.2} s, {rate:.1} tokens/s",
        (first - start).as_secs_f64()
    );
}
