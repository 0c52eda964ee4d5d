//! Times an op's plans against each other.

use super::rig::{Logits, Rig};
use crate::{Error, Plan, plan::Kind};
use burn::tensor::{Tensor, capture, read_sync};
use std::time::{Duration, Instant};

/// Inputs take turns until they outgrow any card's cache.
const ROTATED_BYTES: usize = 128_000_000;
const MOST_CALLS: usize = 32;
/// A graph has about this much work, so that the host's delay in starting it matters little. A call
/// that is longer needs no graph.
const GRAPH_TIME: Duration = Duration::from_millis(4);
/// A call this long fills the device, so more rows change nothing, and timing them would take minutes.
const FULL_TIME: Duration = Duration::from_millis(40);
const REPLAYS: usize = 5;
/// A plan must beat the guess by this share, so that noise does not choose.
const MARGIN: f64 = 0.02;

/// How many buffers of `bytes` take turns.
pub fn copies(bytes: usize) -> usize {
    ROTATED_BYTES.div_ceil(bytes).min(MOST_CALLS)
}

/// Takes one op's buckets in rising order.
pub struct Race<'a> {
    rig: &'a mut Rig,
    logits: Option<Logits>,
    /// The plans whose kernels have run.
    proven: Vec<Plan>,
    /// The winner of the first bucket that filled the device.
    settled: Option<Plan>,
}

impl<'a> Race<'a> {
    pub fn new(rig: &'a mut Rig) -> Self {
        Self { rig, logits: None, proven: Vec::new(), settled: None }
    }

    /// The fastest of `plans`, of which the first is the guess.
    pub fn winner(&mut self, rows: usize, plans: &[Plan]) -> Result<Plan, Error> {
        if self.settled.is_some() || plans.len() == 1 {
            return Ok(self.settled.filter(|plan| plans.contains(plan)).unwrap_or(plans[0]));
        }
        let mut inputs = vec![self.input(rows, 0)];
        // This call also waits for the input to be made.
        self.wall_time(&inputs[0], plans[0])?;
        let rough = self.wall_time(&inputs[0], plans[0])?;
        let calls = (GRAPH_TIME.div_duration_f64(rough) as usize).min(MOST_CALLS);
        let sets = copies(rows * self.rig.width * self.rig.dtype.size()).min(calls);
        inputs.extend((1..sets).map(|index| self.input(rows, index)));

        let mut best = (f64::INFINITY, plans[0]);
        for (rank, &plan) in plans.iter().enumerate() {
            if !self.proven.contains(&plan) {
                self.wall_time(&inputs[0], plan)?;
                self.proven.push(plan);
            }
            let time = match calls {
                0 => self.wall_time(&inputs[0], plan)?.min(self.wall_time(&inputs[0], plan)?),
                _ => self.graph_time(&inputs, plan, calls)?,
            };
            let score = time.as_secs_f64() * if rank == 0 { 1.0 - MARGIN } else { 1.0 };
            if score < best.0 {
                best = (score, plan);
            }
        }
        self.settled = (rough > FULL_TIME).then_some(best.1);
        Ok(best.1)
    }

    fn input(&mut self, rows: usize, index: usize) -> Tensor<2> {
        let Rig { key, width, dtype, ref device, .. } = *self.rig;
        if !key.is_some_and(|key| matches!(key.kind, Kind::Selection | Kind::Draw | Kind::Softmax))
        {
            return self.rig.unwritten(rows);
        }
        self.logits.get_or_insert_with(|| Logits::new(width, dtype, device)).batch(rows, index)
    }

    fn wall_time(&mut self, input: &Tensor<2>, plan: Plan) -> Result<Duration, Error> {
        let start = Instant::now();
        self.rig.run(input, plan, 0).check()?;
        Ok(start.elapsed())
    }

    /// On the device's clock.
    fn graph_time(
        &mut self,
        inputs: &[Tensor<2>],
        plan: Plan,
        calls: usize,
    ) -> Result<Duration, Error> {
        let (device, rig) = (&self.rig.device.clone(), &mut *self.rig);
        let mut graph = capture(device, || {
            (0..calls).fold(None, |_, turn| Some(rig.run(&inputs[turn % inputs.len()], plan, turn)))
        });
        let mut replay = || {
            // SAFETY: the graph borrows the rig and the inputs, which nothing else uses, and it is
            // replayed on the stream that captured it.
            unsafe { graph.replay() };
            // Without a graph, Fusion may still hold the calls.
            device.flush()
        };
        let mut windows = Vec::new();
        // These are not awaited one by one, so that the device is busy while each window opens.
        for _ in 0..REPLAYS {
            let (flushed, window) = device.profile(&mut replay).map_err(Error::device)?;
            flushed.map_err(Error::device)?;
            windows.push(window);
        }
        let times = windows.into_iter().filter_map(|window| read_sync(window.resolve()));
        Ok(times.map(|ticks| ticks.duration()).min().unwrap_or(Duration::MAX))
    }
}
