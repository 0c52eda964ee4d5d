//! The flags, the progress bar and the exit that the examples share.

use crate::device::Backend;
use burn_fused_ops::{Request, WarmUpProgress, WarmUpReport};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::{collections::BTreeSet, process::ExitCode};

/// The device, and how to sample. A setting that is left out is the model's, or else has no effect.
#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true, about = None, long_about = None)]
pub struct SamplingFlags {
    /// Where to run [default: the best device present]
    #[arg(long)]
    pub device: Option<Backend>,
    /// Divides the logits; 0 is greedy
    #[arg(long)]
    pub temperature: Option<f32>,
    /// Keep the best K tokens; 0 is off
    #[arg(long, value_name = "K")]
    pub top_k: Option<i32>,
    /// Keep the best tokens until they hold this probability; 1 is off
    #[arg(long, value_name = "P")]
    pub top_p: Option<f32>,
    /// Keep tokens at least this likely, relative to the best; 0 is off
    #[arg(long, value_name = "P")]
    pub min_p: Option<f32>,
    /// The same seed gives the same tokens [default: a fresh one for each request]
    #[arg(long)]
    pub seed: Option<u64>,
}

impl SamplingFlags {
    /// The request that the flags describe.
    pub fn request(&self) -> Request {
        self.over(Request::default())
    }

    /// `request`, with the settings that the flags give. Any of them asks for sampling.
    pub fn over(&self, mut request: Request) -> Request {
        let samples =
            self.top_k.is_some() || self.top_p.or(self.min_p).is_some() || self.seed.is_some();
        let usual = if samples && request.temperature == 0.0 { 1.0 } else { request.temperature };
        request.temperature = self.temperature.unwrap_or(usual);
        request.top_k = self.top_k.unwrap_or(request.top_k);
        request.top_p = self.top_p.unwrap_or(request.top_p);
        request.min_p = self.min_p.unwrap_or(request.min_p);
        request.seed = self.seed;
        request
    }
}

/// Shows a warm-up's progress, until it is dropped.
pub fn progress_bar() -> anyhow::Result<impl FnMut(WarmUpProgress<'_>)> {
    let style = ProgressStyle::with_template("warming up {bar:30} {pos}/{len} {msg}")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    Ok(move |step: WarmUpProgress<'_>| {
        bar.set_length(step.total as u64);
        bar.set_position(step.done as u64);
        bar.set_message(step.op.to_owned());
    })
}

/// Prints each distinct warning of `reports`.
pub fn print_warnings(reports: &[&WarmUpReport]) {
    let warnings: BTreeSet<&String> = reports.iter().flat_map(|report| &report.warnings).collect();
    warnings.into_iter().for_each(|warning| eprintln!("warning: {warning}"));
}

/// Reports a failure as one line. A reader that closed the pipe, as `head` does, is no failure.
pub fn exit(result: anyhow::Result<()>) -> ExitCode {
    let closed = |error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe;
    match result {
        Err(error) if !error.downcast_ref().is_some_and(closed) => {
            eprintln!("error: {}", format!("{error:#}").replace('\n', " "));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
