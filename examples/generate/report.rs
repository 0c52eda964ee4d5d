//! What goes to stderr before the first answer.

use anyhow::Result;
use burn_fused_models::{Generator, LoadProgress, Model};
use fused_ops_workspace::{
    cli::print_warnings,
    device::{BUILT, Chosen},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::{collections::BTreeSet, path::Path, time::Duration};

pub fn loading_bar() -> Result<impl FnMut(LoadProgress)> {
    let style = ProgressStyle::with_template("loading {bar:30} {bytes}/{total_bytes}")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    Ok(move |progress: LoadProgress| {
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    })
}

/// `was_picked` says that the user named no device.
pub fn model(model: &Model, chosen: &Chosen, was_picked: bool, elapsed: Duration) {
    eprintln!("device: {chosen}");
    if let Some(advice) = chosen.missing_feature(Path::new("/dev"), BUILT).filter(|_| was_picked) {
        eprintln!("{advice}");
    }
    let (dtype, projections) =
        (model.dtype().name(), if model.is_fp8() { " with FP8 projections" } else { "" });
    eprintln!("model: {dtype}{projections}, loaded after {:.2} s", elapsed.as_secs_f64());
}

pub fn kernels(generator: &Generator, elapsed: Duration) {
    let reports = generator.warm_up_reports();
    print_warnings(&reports);
    let plans = reports.iter().flat_map(|report| &report.entries).flat_map(|entry| &entry.plans);
    let names: BTreeSet<String> = plans
        .filter_map(|(_, plan)| plan.to_string().split('(').next().map(str::to_owned))
        .collect();
    let names = if names.is_empty() {
        "none, on the host".to_owned()
    } else {
        Vec::from_iter(names).join(", ")
    };
    eprintln!("kernels: {names}");
    let form = if generator.is_graph() { "one graph" } else { "op by op" };
    eprintln!(
        "step: {form}, with {} tuned shapes, ready after {:.2} s",
        reports[0].entries.len(),
        elapsed.as_secs_f64()
    );
}
