//! The flags and the exit that both examples have.

use crate::device::Backend;
use burn_fused_ops::Request;
use std::process::ExitCode;

/// The device, and how to sample.
#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true, about = None, long_about = None)]
pub struct SamplingFlags {
    /// Where to run [default: the best device present]
    #[arg(long)]
    pub device: Option<Backend>,
    /// Divides the logits; 0 is greedy
    #[arg(long, default_value_t = 1.0)]
    pub temperature: f32,
    /// Keep the best K tokens; 0 is off
    #[arg(long, default_value_t = 0, value_name = "K")]
    pub top_k: i32,
    /// Keep the best tokens until they hold this probability; 1 is off
    #[arg(long, default_value_t = 1.0, value_name = "P")]
    pub top_p: f32,
    /// Keep tokens at least this likely, relative to the best; 0 is off
    #[arg(long, default_value_t = 0.0, value_name = "P")]
    pub min_p: f32,
    /// The same seed gives the same tokens
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl SamplingFlags {
    /// The request that the flags describe.
    pub fn request(&self) -> Request {
        Request::default()
            .with_temperature(self.temperature)
            .with_top_k(self.top_k)
            .with_top_p(self.top_p)
            .with_min_p(self.min_p)
            .with_seed(self.seed)
    }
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
