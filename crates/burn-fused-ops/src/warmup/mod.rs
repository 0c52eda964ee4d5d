//! Tuning and compiling at model load.

mod cache;
mod kernel_cache;
mod report;
mod rig;
mod timing;
mod workload;

pub use cache::merge_tuning_caches;
pub use kernel_cache::enable_kernel_cache;
pub use report::{PlanSource, WarmUpEntry, WarmUpProgress, WarmUpReport};
pub use workload::{HeadShape, Workload};

use crate::{
    Error, Plan,
    plan::{self, Key, tuned},
    setters::setters,
};
use burn::tensor::Device;
use cache::Cache;
use cubecl::client::Client;
use fused_ops_kernels::Hardware;
use rig::Rig;
use std::{collections::HashSet, path::PathBuf, time::Instant};
use timing::Race;

/// The options of [`warm_up`].
///
/// ```
/// # use burn_fused_ops::*;
/// let shipped = WarmUpOptions::default().with_tuning(Tuning::CacheOnly).with_cache("tuning.json".into());
/// assert!(!shipped.exhaustive);
/// ```
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct WarmUpOptions {
    /// Which plans are timed.
    pub tuning: Tuning,
    /// Times every legal plan, and not only the promising ones. Most of that time is spent compiling
    /// them, so it suits a cache that is tuned once and shipped.
    pub exhaustive: bool,
    /// The tuning cache. By default it is the file that `FUSED_OPS_CACHE` names, or else
    /// `burn-fused-ops/tuning.json` in the user's cache folder.
    pub cache: Option<PathBuf>,
}

impl WarmUpOptions {
    setters!(with_tuning: tuning = Tuning, with_exhaustive: exhaustive = bool, with_cache: cache[some] = PathBuf);
}

/// Which plans [`warm_up`] times.
///
/// ```
/// # use burn_fused_ops::*;
/// assert_eq!(WarmUpOptions::default().tuning, Tuning::Missing);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tuning {
    /// Those of the shapes that the cache lacks.
    #[default]
    Missing,
    /// None. A shape that the cache lacks takes the best guess, and nothing is written.
    CacheOnly,
    /// All, in place of what the cache holds for these shapes.
    Afresh,
}

/// Chooses a plan for each op of `workload` and each power of two of rows, and compiles them all.
/// Later calls on `device` use those plans, and compile nothing. Only scratch buffers are touched.
///
/// Trouble with the cache is a warning in the report. On Flex there is nothing to do. It captures
/// graphs, so meanwhile no other thread may wait on a CUDA device.
///
/// # Errors
/// If a size or a dtype is out of range, or the device fails.
///
/// ```
/// use burn::tensor::{DType, Device};
/// use burn_fused_ops::{SamplerConfig, WarmUpOptions, Workload, warm_up};
///
/// let workload = Workload::new(DType::BF16, 64, 4096)
///     .with_sampler(SamplerConfig::new(128_256, 64))
///     .with_norm(4096, false)
///     .with_fp8_linear([6144, 4096]);
/// let report = warm_up(&workload, &WarmUpOptions::default(), &Device::flex(), |step| {
///     eprintln!("{}/{} {}", step.done, step.total, step.op);
/// })?;
/// assert!(report.to_string().ends_with("tuned 0, reused 0"));
/// # Ok::<(), burn_fused_ops::Error>(())
/// ```
pub fn warm_up(
    workload: &Workload,
    options: &WarmUpOptions,
    device: &Device,
    mut progress: impl FnMut(WarmUpProgress<'_>),
) -> Result<WarmUpReport, Error> {
    let (start, device) = (Instant::now(), &device.clone().without_autodiff());
    workload.validate(device)?;
    let (total, mut entries, mut warnings) = (workload.needs.len(), Vec::new(), Vec::new());
    if let Some(client) = plan::client(device) {
        let cache = Cache::open(options.cache.clone(), &client);
        let mut chooser =
            Chooser { client, cache, tuning: options.tuning, exhaustive: options.exhaustive };
        let mut chosen = HashSet::new();
        for (done, need) in workload.needs.iter().enumerate() {
            progress(WarmUpProgress { done, total, op: need.name() });
            let mut rig = Rig::new(need, workload, device, chooser.client.clone())?;
            if let Some(key) = rig.key.filter(|key| chosen.insert(*key)) {
                entries.push(chooser.choose(key, &mut rig)?);
            }
            chooser.compile(&mut rig)?;
        }
        warnings = chooser.cache.warnings;
    }
    progress(WarmUpProgress { done: total, total, op: "" });
    let (kernel_cache, elapsed) = (kernel_cache::is_on(), start.elapsed());
    Ok(WarmUpReport { entries, warnings, kernel_cache, elapsed })
}

struct Chooser {
    client: Client,
    cache: Cache,
    tuning: Tuning,
    exhaustive: bool,
}

impl Chooser {
    fn choose(&mut self, key: Key, rig: &mut Rig) -> Result<WarmUpEntry, Error> {
        let hardware = &Hardware::of(&self.client);
        let cached = match self.tuning {
            Tuning::Afresh => Default::default(),
            _ => self.cache.plans(key, hardware),
        };
        let buckets = tuned::bucket(rig.most_rows) + 1;
        let (mut race, mut source) = (Race::new(rig), PlanSource::Reused);
        let (mut plans, mut timed) = (Vec::new(), Vec::new());
        for rows in (0..buckets).map(|bucket| 1 << bucket) {
            plans.push(match cached.get(&rows) {
                Some(&plan) => plan,
                None if self.tuning == Tuning::CacheOnly => {
                    source = PlanSource::Guessed;
                    key.legal(hardware, rows)[0]
                }
                None => {
                    source = PlanSource::Tuned;
                    let candidates = match self.exhaustive {
                        true => key.legal(hardware, rows),
                        false => key.promising(hardware, rows, buckets),
                    };
                    let winner = race.winner(rows, &candidates)?;
                    timed.push((rows, winner));
                    winner
                }
            });
        }
        drop(race);
        if !timed.is_empty() {
            self.cache.store(key, &timed);
            rig.device.memory_cleanup();
        }

        let listed = (0..).map(|bucket| 1 << bucket).zip(plans.iter().copied()).collect();
        // The cache may also know batches larger than this workload's.
        let larger =
            (buckets as u32..).map_while(|bucket| cached.get(&1usize.checked_shl(bucket)?));
        plans.extend(larger);
        tuned::install(&self.client, key, &plans);
        Ok(WarmUpEntry { op: key.to_string(), source, plans: listed })
    }

    /// Besides its plan, a kernel varies with the rows only at thresholds: past one row, and where
    /// a cube or an index grows. So the two ends of each plan's range reach every kernel.
    fn compile(&self, rig: &mut Rig) -> Result<(), Error> {
        let (key, most) = (rig.key, rig.most_rows);
        let plan = |rows: usize| key.and_then(|key| tuned::find(&self.client, key, rows));
        let edges = (0..tuned::bucket(most)).map(|bucket| 1 << bucket);
        let changes = edges.filter(|&rows| rows == 1 || plan(rows) != plan(rows + 1));
        let mut counts: Vec<usize> = changes.flat_map(|rows| [rows, rows + 1]).collect();
        counts.push(most);
        counts.dedup();
        counts.into_iter().try_for_each(|rows| rig.run_every_form(rows, Plan::default()))
    }
}
