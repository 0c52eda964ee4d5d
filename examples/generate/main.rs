//! Answers prompts with a model from a folder or the Hugging Face Hub.

mod answers;
mod flags;
mod report;

use answers::{Answers, Style};
use anyhow::{Context, Result, ensure};
use burn_fused_models::{
    Drafter, Generator, GeneratorOptions, Job, LoadOptions, Message, Model, ModelConfig,
    ModelFiles, Tokenizer,
};
use burn_fused_ops::{Request, enable_kernel_cache};
use clap::Parser;
use flags::{Flags, Placement};
use fused_ops_workspace::{
    cli::{exit, progress_bar},
    device::Chosen,
};
use std::{
    io::{IsTerminal, Write},
    path::Path,
    process::ExitCode,
    time::Instant,
};

fn main() -> ExitCode {
    exit(run(&Flags::parse()))
}

fn run(flags: &Flags) -> Result<()> {
    let start = Instant::now();
    // Before anything is downloaded.
    flags.request(Request::default())?;
    let files = ModelFiles::open(&flags.model)?;
    let draft_files = flags.draft.as_ref().map(ModelFiles::open).transpose()?;
    let own_context = context(&files, draft_files.as_ref())?;
    let tokenizer = Tokenizer::load(&files)?;
    let prompts = prompts(flags, &tokenizer)?;
    let longest = prompts.iter().map(Vec::len).fold(0, usize::max);
    let limit = flags.context.map_or(own_context, |context| own_context.min(context.get()));
    ensure!(longest < limit, "the prompt has {longest} tokens, and the model's context is {limit}");

    let mut options = LoadOptions::default().with_fp8(flags.fp8);
    options.dtype = flags.dtype.map(Into::into);
    options.context = limit.min(match flags.context {
        _ if !flags.chat => longest.saturating_add(flags.max_tokens.max(1)),
        Some(context) => context.get(),
        None => options.context,
    });
    // Without it, kernels are compiled again at each start.
    enable_kernel_cache(None).ok();
    let chosen = Chosen::open(flags.sampling.device)?;
    let model = Model::load_with(&files, &options, &chosen.device, report::loading_bar()?)?;
    report::model(&model, &chosen, flags.sampling.device.is_none(), start.elapsed());
    if flags.perplexity.is_some() {
        let perplexity = model.perplexity(&prompts[0])?;
        return Ok(writeln!(
            std::io::stdout(),
            "perplexity {perplexity:.3} over {longest} tokens"
        )?);
    }

    let request = flags.request(model.generation.request.clone())?;
    let drafter = match draft_files {
        Some(files) => {
            let drafter =
                Model::load_with(&files, &options, &chosen.device, report::loading_bar()?)?;
            Some(Drafter::Model(Box::new(drafter)))
        }
        None => flags.lookup.then_some(Drafter::Lookup),
    };
    let mut generator = generator(model, drafter, flags, &prompts)?;
    report::kernels(&generator, start.elapsed());
    let job = |prompt: Vec<u32>| Job::new(prompt, flags.max_tokens).with_request(request.clone());
    if flags.chat {
        return chat(&mut generator, &tokenizer, flags, job);
    }
    let style = if flags.prompts.is_some() { Style::JsonLines } else { Style::Text };
    Answers::new(&tokenizer, style).print_all(&mut generator, prompts.into_iter().map(job))?;
    Ok(())
}

/// The longest that the model and any draft model both have. A mismatch shows before either is loaded.
fn context(files: &ModelFiles, draft_files: Option<&ModelFiles>) -> Result<usize> {
    let own = ModelConfig::read(files)?;
    let Some(draft) = draft_files.map(ModelConfig::read).transpose()? else {
        return Ok(own.context);
    };
    ensure!(
        draft.vocab == own.vocab,
        "the draft model has a vocabulary of {}, and the model one of {}",
        draft.vocab,
        own.vocab
    );
    Ok(own.context.min(draft.context))
}

/// Those that are known before the model is loaded.
fn prompts(flags: &Flags, tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>> {
    if let Some(path) = &flags.perplexity {
        let tokens = tokenizer.encode(&read_text(path)?)?;
        ensure!(tokens.len() > 1, "{} has fewer than two tokens", path.display());
        return Ok(vec![tokens]);
    }
    let is_raw = flags.raw || !tokenizer.has_template();
    ensure!(
        !is_raw || !flags.chat && flags.system.is_none(),
        "the model has no chat template, which --chat and --system need"
    );
    let texts: Vec<String> = match &flags.prompts {
        _ if flags.chat => return Ok(Vec::new()),
        Some(path) => read_text(path)?
            .lines()
            .filter(|line| !line.trim().is_empty())
            .map(str::to_owned)
            .collect(),
        None => flags.prompt.clone(),
    };
    ensure!(!texts.is_empty(), "the file of prompts has none");
    let encode = |text: &String| {
        let messages: Vec<_> =
            flags.system.iter().map(Message::system).chain([Message::user(text)]).collect();
        let tokens = if is_raw { tokenizer.encode(text)? } else { tokenizer.chat(&messages)? };
        ensure!(!tokens.is_empty(), "a prompt has no tokens");
        Ok(tokens)
    };
    texts.iter().map(encode).collect()
}

/// No larger than `prompts` need.
fn generator(
    model: Model,
    drafter: Option<Drafter>,
    flags: &Flags,
    prompts: &[Vec<u32>],
) -> Result<Generator> {
    let mut options =
        GeneratorOptions::default().with_rows(prompts.len().clamp(1, flags.batch.get()));
    (options.eager, options.on_host) = (flags.eager, flags.sampler == Placement::Host);
    (options.drafter, options.drafts) = (drafter, flags.drafts.into());
    options.batch_invariant = flags.batch_invariant;
    if !flags.chat {
        let tokens: usize = prompts.iter().map(Vec::len).sum();
        options.prefill_tokens = options.prefill_tokens.min(tokens.next_power_of_two());
    }
    Ok(Generator::with_options(model, &options, progress_bar()?)?)
}

fn chat(
    generator: &mut Generator,
    tokenizer: &Tokenizer,
    flags: &Flags,
    job: impl Fn(Vec<u32>) -> Job,
) -> Result<()> {
    let mut messages: Vec<_> = flags.system.iter().map(Message::system).collect();
    let invite = || {
        if std::io::stdin().is_terminal() {
            eprint!("> ");
        }
    };
    invite();
    for line in std::io::stdin().lines() {
        let line = line.context("cannot read stdin")?;
        let message = line.trim_start_matches('\u{feff}');
        if !message.trim().is_empty() {
            messages.push(Message::user(message));
            let turn = job(tokenizer.chat(&messages)?);
            let answers = Answers::new(tokenizer, Style::Text).print_all(generator, [turn])?;
            messages.extend(answers.into_iter().map(Message::assistant));
        }
        invite();
    }
    Ok(())
}

/// Without any byte-order mark, and with Unix line endings.
fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{} is not UTF-8 text", path.display());
    Ok(text.replace("\r\n", "\n"))
}
