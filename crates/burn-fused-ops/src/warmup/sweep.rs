//! A step over a range of row counts, and the few counts that reach all of its kernels.

use crate::{
    support::{error::Error, rehearsal},
    tune::{PlanTable, Step, TunedCall, bucket, discover},
};
use burn::tensor::Device;
use cubecl::{client::Client, prelude::KernelId};
use std::collections::HashSet;

pub struct Sweep<'a> {
    pub(super) step: Step<'a>,
    /// In rising order.
    points: Vec<Point>,
}

/// What the step does on one row count.
struct Point {
    rows: usize,
    calls: Vec<TunedCall>,
    kernels: HashSet<KernelId>,
}

impl<'a> Sweep<'a> {
    /// For any number of rows up to `most`.
    pub fn up_to(most: usize, step: Step<'a>) -> Self {
        let powers = (0..bucket(most).ilog2()).map(|log| 1 << log);
        Self::at(powers.chain([most]), step)
    }

    /// For these numbers of rows, which rise.
    pub fn at(counts: impl IntoIterator<Item = usize>, step: Step<'a>) -> Self {
        let point = |rows| Point { rows, calls: Vec::new(), kernels: HashSet::new() };
        Self { step, points: counts.into_iter().map(point).collect() }
    }

    /// Finds its calls and their kernels, and compiles none.
    pub(super) fn discover(&mut self, device: &Device, client: &Client) -> Result<(), Error> {
        for point in &mut self.points {
            let run = || rehearsal::run_dry(device, client, || (self.step)(point.rows));
            let (kernels, calls) = discover(client, PlanTable::default(), run);
            (point.kernels, point.calls) = (kernels?.ids().clone(), calls);
        }
        Ok(())
    }

    pub(super) fn calls(&self) -> impl Iterator<Item = &TunedCall> {
        self.points.iter().flat_map(|point| &point.calls)
    }

    /// The row counts that launch every kernel of the step under `plans`.
    ///
    /// Besides its plan, a kernel varies with the rows only at thresholds, such as where a cube or an
    /// index grows. So only a range whose two ends differ can hold a new one, and then at an end.
    pub(super) fn covering_rows(&self, plans: &PlanTable) -> Vec<usize> {
        let chosen = |point: &Point| -> HashSet<_> {
            point
                .calls
                .iter()
                .map(|call| (call.key.clone(), plans.get(&call.key, call.rows)))
                .collect()
        };
        let mut counts = vec![self.points[0].rows];
        for [below, above] in self.points.array_windows() {
            if below.kernels != above.kernels || chosen(below) != chosen(above) {
                counts.extend([below.rows, below.rows + 1, above.rows]);
            }
        }
        counts.push(self.points[self.points.len() - 1].rows);
        counts.dedup();
        counts
    }
}
