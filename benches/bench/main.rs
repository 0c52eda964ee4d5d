//! Times every op on the device that `FUSED_OPS_DEVICE` names, and writes
//! `benches/results/<gpu>.jsonl`. `docs/performance.md` gives the method.

mod attention;
mod decode;
mod experts;
mod gemm;
mod inputs;
mod latent;
mod layers;
mod limits;
mod linear;
mod mask;
mod quantize;
mod recorder;
mod rope;
mod sample;
mod softmax;
mod timing;
#[cfg(feature = "autodiff")]
mod training;
mod verify;
mod warmup;

use anyhow::Result;
use clap::Parser;
use fused_ops_workspace::{cli::exit, device::Chosen};
use recorder::Recorder;
use std::{path::PathBuf, process::ExitCode};

/// Times the fused ops, checking each case's result first.
#[derive(Parser)]
struct Flags {
    /// Time only the cases whose names contain one of these. The file's other cases are kept
    filters: Vec<String>,
    /// Where to write the results [default: benches/results/<gpu>.jsonl]
    #[arg(long)]
    out: Option<PathBuf>,
    /// Also time every plan of each case
    #[arg(long)]
    plans: bool,
    /// Leave out stock Burn and the host sampler
    #[arg(long)]
    ours_only: bool,
    /// The commit that was built [default: asks git]
    #[arg(long)]
    commit: Option<String>,
    /// Run as one start of a server, with its caches in this folder
    #[arg(long, hide = true)]
    start_in: Option<PathBuf>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    exit(run(Flags::parse()))
}

fn run(flags: Flags) -> Result<()> {
    if let Some(folder) = &flags.start_in {
        return warmup::start(folder);
    }
    // It only shortens the run, and a build may lack it.
    burn_fused_ops::enable_kernel_cache(Some(env!("CARGO_TARGET_TMPDIR").as_ref())).ok();
    let mut recorder = Recorder::new(Chosen::from_env()?, flags)?;
    limits::run(&mut recorder)?;
    softmax::run(&mut recorder)?;
    sample::run(&mut recorder)?;
    verify::run(&mut recorder)?;
    mask::run(&mut recorder)?;
    layers::run(&mut recorder)?;
    rope::run(&mut recorder)?;
    quantize::run(&mut recorder)?;
    gemm::run(&mut recorder)?;
    linear::run(&mut recorder)?;
    attention::run(&mut recorder)?;
    latent::run(&mut recorder)?;
    experts::run(&mut recorder)?;
    #[cfg(feature = "autodiff")]
    training::run(&mut recorder)?;
    decode::run(&mut recorder)?;
    warmup::run(&mut recorder)?;
    recorder.finish()
}
