//! Picks the cases to run, and keeps their figures.

use crate::Flags;
use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device};
use burn_fused_ops::{Plan, WarmUpOptions, WarmUpReport, Workload, warm_up};
use fused_ops_workspace::device::{Backend, Chosen};
use serde::Serialize;
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
};

/// What `--ours-only` leaves out.
const COMPARED: [&str; 2] = ["burn", "host"];

/// A line of results. Times are in microseconds.
#[derive(Serialize)]
pub struct Case {
    case: String,
    ours: f64,
    #[serde(flatten)]
    others: BTreeMap<&'static str, f64>,
    /// The traffic that no implementation can avoid.
    bytes: usize,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub plans: BTreeMap<String, f64>,
    /// Of a step, by op.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    parts: BTreeMap<&'static str, f64>,
    /// The most memory that the pool held, beyond the inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scratch_bytes: Option<u64>,
}

impl Case {
    pub fn new(case: String, ours: f64, bytes: usize) -> Self {
        Self {
            case,
            ours: rounded(ours),
            others: BTreeMap::new(),
            bytes,
            plans: BTreeMap::new(),
            parts: BTreeMap::new(),
            scratch_bytes: None,
        }
    }

    pub fn beside(&mut self, who: &'static str, micros: f64) {
        self.others.insert(who, rounded(micros));
    }

    pub fn part(&mut self, op: &'static str, micros: f64) {
        self.parts.insert(op, rounded(micros));
    }

    pub fn time_plans(
        &mut self,
        plans: impl IntoIterator<Item = Plan>,
        mut time: impl FnMut(Plan) -> Result<f64>,
    ) -> Result<()> {
        for plan in plans {
            self.plans.insert(plan.to_string(), rounded(time(plan)?));
        }
        Ok(())
    }
}

fn rounded(micros: f64) -> f64 {
    (micros * 100.0).round() / 100.0
}

pub struct Recorder {
    pub device: Device,
    flags: Flags,
    out: PathBuf,
    commit: String,
    header: Value,
    cases: Vec<Value>,
    /// The names of those that this run has timed.
    timed: Vec<String>,
    /// Holds a tuning cache that starts empty.
    folder: tempfile::TempDir,
    /// What warm-up chose for the next case.
    chosen: Option<Plan>,
}

impl Recorder {
    pub fn new(chosen: Chosen, flags: Flags) -> Result<Self> {
        let compiler = match chosen.backend {
            Backend::Cuda if cfg!(feature = "nvrtc") => "nvrtc",
            Backend::Rocm if cfg!(feature = "hiprtc") => "hiprtc",
            Backend::Cuda | Backend::Rocm | Backend::Cpu => "llvm",
            Backend::Wgpu => "wgsl",
            Backend::Flex => "none",
        };
        let (gpu, commit) =
            (chosen.model(), flags.commit.clone().map_or_else(checked_out_commit, Ok)?);
        let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
        let header =
            json!({"gpu": gpu, "commit": commit, "compiler": compiler, "host_profile": profile});
        println!("{header}");

        let words = gpu.split(|letter: char| !letter.is_alphanumeric());
        let file: Vec<&str> = words.filter(|word| !["", "NVIDIA", "AMD"].contains(word)).collect();
        let usual =
            PathBuf::from(format!("benches/results/{}.jsonl", file.join("-").to_lowercase()));
        let out = flags.out.clone().unwrap_or(usual);
        let mut cases = Vec::new();
        if out.exists() {
            cases = earlier_cases(&out, &header)
                .with_context(|| format!("cannot add to {}", out.display()))?;
        }
        let (device, folder) = (chosen.device, tempfile::tempdir()?);
        Ok(Self {
            device,
            flags,
            out,
            commit,
            header,
            cases,
            timed: Vec::new(),
            folder,
            chosen: None,
        })
    }

    /// Returns the plan that the first op of `workload` now has at its largest size.
    pub fn warm_up(&mut self, workload: &Workload) -> Result<Plan> {
        let report = self.warm_up_all(workload)?;
        self.chosen = report.entries.first().and_then(|entry| Some(entry.plans.last()?.1));
        Ok(self.chosen.unwrap_or_default())
    }

    pub fn warm_up_all(&self, workload: &Workload) -> Result<WarmUpReport> {
        let options = WarmUpOptions::default().with_cache(self.folder.path().join("tuning.json"));
        Ok(warm_up(workload, &options, &self.device, |_| {})?)
    }

    /// As [`warm_up`](Self::warm_up), for an op that no workload describes.
    pub fn warm_up_with<T: Into<burn_fused_ops::StepOutput>>(
        &mut self,
        rows: usize,
        step: impl FnMut(usize) -> T,
    ) -> Result<()> {
        let options = WarmUpOptions::default().with_cache(self.folder.path().join("tuning.json"));
        let report = burn_fused_ops::warm_up_with(step, rows, &options, &self.device, |_| {})?;
        self.chosen = report.entries.first().and_then(|entry| Some(entry.plans.last()?.1));
        Ok(())
    }

    pub fn wants_in(&self, case: &str, dtype: DType) -> bool {
        self.wants(case) && self.device.supports_dtype(dtype)
    }

    pub fn wants(&self, case: &str) -> bool {
        self.flags.filters.is_empty()
            || self.flags.filters.iter().any(|filter| case.contains(filter))
    }

    pub fn compares(&self) -> bool {
        !self.flags.ours_only
    }

    /// `plans` if they are to be timed, else none.
    pub fn swept(&self, plans: Vec<Plan>) -> Vec<Plan> {
        if self.flags.plans { plans } else { Vec::new() }
    }

    pub fn record(&mut self, case: &Case) -> Result<()> {
        let mut line = serde_json::to_value(case)?;
        if let Some(plan) = self.chosen.take() {
            line["plan"] = plan.to_string().into();
        }
        println!("{line}");
        line["commit"] = self.commit.as_str().into();
        match self.cases.iter_mut().find(|earlier| earlier["case"] == case.case) {
            Some(earlier) => {
                // Those left out of this run keep their figures, and the commit that they are of.
                for who in COMPARED {
                    if self.flags.ours_only && !earlier[who].is_null() {
                        line[who] = earlier[who].clone();
                        let commit = earlier.get("compared_at").unwrap_or(&earlier["commit"]);
                        line["compared_at"] = commit.clone();
                    }
                }
                *earlier = line;
            }
            None => self.cases.push(line),
        }
        self.timed.push(case.case.clone());
        self.device.memory_cleanup();
        self.save()
    }

    /// A run of every case drops those that the benchmark no longer has.
    pub fn finish(mut self) -> Result<()> {
        if self.flags.filters.is_empty() && !self.flags.ours_only {
            self.cases.retain(|line| self.timed.iter().any(|name| line["case"] == *name));
        }
        self.save()
    }

    /// After every case, so that an interrupted run keeps what it has timed.
    fn save(&self) -> Result<()> {
        let text: String =
            [&self.header].into_iter().chain(&self.cases).map(|line| format!("{line}\n")).collect();
        std::fs::write(&self.out, text)
            .with_context(|| format!("cannot write {}", self.out.display()))
    }
}

/// The cases of a results file, each with the commit that it was timed at.
fn earlier_cases(path: &Path, header: &Value) -> Result<Vec<Value>> {
    let mut lines = std::fs::read_to_string(path)?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<Vec<Value>, _>>()?
        .into_iter();
    let earlier = lines.next().unwrap_or_default();
    for field in ["gpu", "compiler"] {
        ensure!(
            earlier[field] == header[field],
            "its {field} is {}, not {}; pass another --out",
            earlier[field],
            header[field]
        );
    }
    let stamp = |mut case: Value| {
        case.as_object_mut()
            .context("a line is not an object")?
            .entry("commit")
            .or_insert(earlier["commit"].clone());
        Ok(case)
    };
    lines.map(stamp).collect()
}

fn checked_out_commit() -> Result<String> {
    let output = Command::new("git").args(["describe", "--always", "--dirty"]).output().ok();
    let output = output
        .filter(|output| output.status.success())
        .context("git names no commit here: pass --commit")?;
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
