//! The suite, on the device that `FUSED_OPS_DEVICE` names. What that device cannot run is listed
//! as ignored, with the reason.

mod attention;
mod backend;
mod contract;
mod decoder;
mod experts;
mod failures;
mod fp8;
mod layers;
mod linear;
mod mask;
mod models;
mod properties;
mod real_logits;
mod sampler;
mod softmax;
mod support;
mod threads;
mod warmup;

use support::Suite;

fn main() -> anyhow::Result<std::process::ExitCode> {
    // A decoder tunes itself, which must neither read nor write the user's own cache.
    let folder = tempfile::tempdir()?;
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("FUSED_OPS_CACHE", folder.path().join("tuning.json")) };
    let mut suite = Suite::new(fused_ops_workspace::device::Chosen::from_env()?);
    contract::register(&mut suite);
    backend::register(&mut suite);
    softmax::register(&mut suite);
    mask::register(&mut suite);
    sampler::register(&mut suite);
    real_logits::register(&mut suite);
    layers::register(&mut suite);
    fp8::register(&mut suite);
    linear::register(&mut suite);
    attention::register(&mut suite);
    experts::register(&mut suite);
    decoder::register(&mut suite);
    models::register(&mut suite);
    failures::register(&mut suite);
    properties::register(&mut suite);
    threads::register(&mut suite);
    warmup::register(&mut suite);
    Ok(suite.run())
}
