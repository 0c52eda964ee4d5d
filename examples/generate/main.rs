//! Answers prompts with a Llama model, as one batch whose step is a graph.

mod answers;
mod chat;
mod config;
mod files;
mod generation;
mod perplexity;
mod template;
mod weights;

use answers::Answers;
use anyhow::{Result, bail, ensure};
use burn::tensor::Device;
use burn_fused_ops::{
    Decoder, DecoderConfig, Next, Prompt, SamplerConfig, WarmUpOptions, enable_kernel_cache,
};
use chat::Chat;
use clap::{Parser, ValueEnum};
use config::Config;
use files::ModelFiles;
use fused_ops_workspace::{
    cli::{SamplingFlags, exit, print_warnings, progress_bar},
    device::{Backend, Chosen},
    llama::{Llama, PAGE_SIZE},
};
use generation::Generation;
use std::{io::Write, path::PathBuf, process::ExitCode};
use weights::StoredWeights;

/// Streams a Llama model's answer to stdout.
#[derive(Parser)]
#[command(name = "generate")]
struct Flags {
    /// The user's message. Repeat it for a batch, whose answers are printed in turn, a blank line apart
    #[arg(long, default_value = "What is the capital of France?", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// A Hugging Face id, downloaded on first use, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Stop after this many tokens
    #[arg(long, default_value_t = 128)]
    max_tokens: usize,
    #[command(flatten)]
    sampling: SamplingFlags,
    /// Above 1, discourages the tokens of the prompt and the answer [default: the model's, or 1]
    #[arg(long)]
    repetition_penalty: Option<f32>,
    /// Where tokens are drawn
    #[arg(long, default_value = "device")]
    sampler: Placement,
    /// Run each step op by op, and not as a graph
    #[arg(long)]
    eager: bool,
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
    let request = |penalty: Option<f32>| {
        let request = flags.sampling.request().with_repetition_penalty(penalty.unwrap_or(1.0));
        request.validate().map(|()| request)
    };
    // Before anything is downloaded.
    request(flags.repetition_penalty)?;
    let files = ModelFiles::open(&flags.model)?;
    let config = Config::read(&files)?;
    let generation = Generation::read(&files, &config)?;
    let request = request(flags.repetition_penalty.or(generation.repetition_penalty))?;
    let chat = Chat::read(&files)?;

    let prompts = match &flags.perplexity {
        Some(text) => vec![perplexity::tokens(text, &chat)?],
        None => flags.prompt.iter().map(|prompt| chat.encode(prompt)).collect::<Result<_>>()?,
    };
    let (context, vocab) = (config.max_position_embeddings, config.vocab_size);
    for prompt in &prompts {
        let len = prompt.len();
        ensure!(len > 0, "a prompt has no tokens");
        ensure!(len < context, "the prompt has {len} tokens, and the model's context is {context}");
        ensure!(
            prompt.iter().all(|&token| (token as usize) < vocab),
            "the tokenizer has more than the model's {vocab} tokens"
        );
    }
    let budgets: Vec<usize> =
        prompts.iter().map(|prompt| flags.max_tokens.min(context - prompt.len())).collect();
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(1);
    let positions = context.min(longest.saturating_add(flags.max_tokens));
    let checkpoint = weights::open(&files)?;

    // Without it, kernels are compiled again at each start.
    enable_kernel_cache(None).ok();
    let chosen = Chosen::open(flags.sampling.device)?;
    let device = &chosen.device;
    let weights =
        StoredWeights { checkpoint, device, fp8: flags.fp8, may_tie: config.tie_word_embeddings };
    let model = Llama::load(config.shape(positions, weights.is_tied())?, &weights, device)?;
    weights.require_all_used()?;
    eprintln!("device: {chosen}");
    if chosen.backend == Backend::Flex && flags.sampling.device.is_none() {
        eprintln!(
            "no GPU was found: for one, build with `--features cuda` (NVIDIA) or `--features rocm` (AMD)"
        );
    }
    if flags.perplexity.is_some() {
        let perplexity = perplexity::measure(&model, &prompts[0], device)?;
        return Ok(writeln!(
            std::io::stdout(),
            "perplexity {perplexity:.3} over {longest} tokens"
        )?);
    }

    let mut decoder = decoder(model, flags, &prompts, positions, device)?;
    let mut answers = Answers::new(&chat.tokenizer, &budgets);
    for (row, prompt) in prompts.iter().enumerate().filter(|&(row, _)| budgets[row] > 0) {
        decoder.submit(row, &Prompt::new(prompt.clone()).with_request(request.clone()))?;
    }
    while answers.print()? {
        for (row, next) in decoder.step()?.into_iter().enumerate() {
            let token = match next {
                Next::Idle | Next::Prefilling => continue,
                Next::Token(token) => token,
                other => {
                    bail!(decoder.flag(row).map_or(format!("{other:?}"), |flag| flag.to_string()))
                }
            };
            if !answers.push(row, (!generation.ends_at(token)).then_some(token))? {
                decoder.stop(row)?;
            }
        }
    }
    answers.report_speed();
    Ok(())
}

/// Warms up the prefills of `prompts` and the step, and captures the step.
fn decoder(
    model: Llama,
    flags: &Flags,
    prompts: &[Vec<u32>],
    positions: usize,
    device: &Device,
) -> Result<Decoder<Llama>> {
    let (rows, pages) = (prompts.len(), positions.div_ceil(PAGE_SIZE));
    let sampler =
        SamplerConfig::new(model.shape.vocab, rows).with_on_host(flags.sampler == Placement::Host);
    let config = DecoderConfig::new(sampler, [pages, PAGE_SIZE]).with_eager(flags.eager);
    let (caches, options) = (model.caches(rows * pages)?, WarmUpOptions::default());
    let mut decoder =
        Decoder::with_warm_up(model, caches, config, &options, device, progress_bar()?)?;
    let prefills =
        decoder.warm_up_prompts(prompts.iter().map(Vec::len).sum(), &options, progress_bar()?)?;
    let report = decoder.warm_up_report();
    print_warnings(&[&prefills, report]);
    let form = if decoder.is_graph() { "one graph" } else { "op by op" };
    eprintln!("step: {form}, with {} tuned shapes", report.entries.len());
    Ok(decoder)
}
