//! Times an op's plans against each other.

use super::{Plan, Scratch};
use crate::support::{
    error::{Error, ErrorSource},
    graph::Graph,
    output::StepOutput,
};
use burn::tensor::{Device, Tensor};
use cubecl::client::Client;
use std::time::{Duration, Instant};

/// Inputs are rotated until they outgrow any card's L2 cache.
const ROTATED_BYTES: usize = 128_000_000;
const MOST_CALLS: usize = 32;
/// A graph has about this much work, so that the delay in starting it matters little.
const GRAPH_TIME: Duration = Duration::from_micros(300);
/// A call this long fills the device, so more rows change nothing, and timing them would take minutes.
const FULL_TIME: Duration = Duration::from_millis(40);
const SAMPLES: usize = 5;
/// A plan must beat the guess by this share, so that noise does not choose.
const MARGIN: f64 = 0.02;
/// A timing of short calls makes a multiple of this many, so that an op may vary its inputs in a cycle.
pub const INPUT_PERIOD: usize = 8;

/// How many buffers of `bytes` are rotated.
pub fn copies(bytes: usize) -> usize {
    ROTATED_BYTES.div_ceil(bytes).min(MOST_CALLS)
}

/// An op on scratch buffers, called as a model calls it.
pub struct Harness {
    inputs: Box<dyn FnMut(usize, usize) -> Vec<Tensor<2>> + Send>,
    call: Box<dyn FnMut(Tensor<2>, Plan, usize) -> StepOutput + Send>,
}

impl Harness {
    /// `inputs` is given the rows and the number of calls, and makes the inputs that those rotate
    /// through. `call` also gets the call's number, by which an op may rotate its weights or pages.
    pub fn new<T: Into<StepOutput>>(
        inputs: impl FnMut(usize, usize) -> Vec<Tensor<2>> + Send + 'static,
        mut call: impl FnMut(Tensor<2>, Plan, usize) -> T + Send + 'static,
    ) -> Self {
        let call = move |input, plan, number| call(input, plan, number).into();
        Self { inputs: Box::new(inputs), call: Box::new(call) }
    }

    /// For an op whose time does not depend on its input's values.
    pub fn on_scratch<T: Into<StepOutput>>(
        scratch: Scratch,
        width: usize,
        call: impl FnMut(Tensor<2>, Plan, usize) -> T + Send + 'static,
    ) -> Self {
        let inputs = move |rows: usize, calls: usize| {
            let count = copies(rows * width * scratch.dtype.size()).min(calls);
            (0..count).map(|_| scratch.floats([rows, width])).collect()
        };
        Self::new(inputs, call)
    }
}

/// Takes one op's buckets in rising order.
pub struct Timer {
    harness: Harness,
    device: Device,
    client: Client,
    /// The fastest plan of the first bucket that filled the device.
    at_saturation: Option<Plan>,
}

impl Timer {
    pub fn new(harness: Harness, device: &Device, client: &Client) -> Self {
        Self { harness, device: device.clone(), client: client.clone(), at_saturation: None }
    }

    /// Makes the launches that [`fastest`](Self::fastest) may make.
    pub fn call_each(&mut self, rows: usize, plans: &[Plan]) -> Result<(), Error> {
        let input = &(self.harness.inputs)(rows, 1)[0];
        plans.iter().try_for_each(|&plan| (self.harness.call)(input.clone(), plan, 0).wait())
    }

    /// The fastest of `plans`, of which the first is the guess.
    pub fn fastest(&mut self, rows: usize, plans: &[Plan]) -> Result<Plan, Error> {
        if self.at_saturation.is_some() || plans.len() == 1 {
            return Ok(self.at_saturation.filter(|plan| plans.contains(plan)).unwrap_or(plans[0]));
        }
        let mut inputs = (self.harness.inputs)(rows, 1);
        let rough = self.time(&inputs, plans[0], 1)?;
        if rough < 4 * GRAPH_TIME {
            let calls = (GRAPH_TIME.div_duration_f64(rough) as usize).clamp(1, MOST_CALLS);
            let calls = calls.next_multiple_of(INPUT_PERIOD);
            inputs = (self.harness.inputs)(rows, calls);
            return self.compare(&inputs, plans, calls);
        }
        let fastest = self.compare(&inputs, plans, 1)?;
        self.at_saturation = (rough > FULL_TIME).then_some(fastest);
        Ok(fastest)
    }

    fn compare(
        &mut self,
        inputs: &[Tensor<2>],
        plans: &[Plan],
        calls: usize,
    ) -> Result<Plan, Error> {
        let mut best = (f64::INFINITY, plans[0]);
        for (rank, &plan) in plans.iter().enumerate() {
            let time = self.time(inputs, plan, calls)?.as_secs_f64();
            let score = if rank == 0 { time * (1.0 - MARGIN) } else { time };
            if score < best.0 {
                best = (score, plan);
            }
        }
        Ok(best.1)
    }

    /// The least time of `calls` calls: replayed on the device's clock, or else on the host's.
    fn time(&mut self, inputs: &[Tensor<2>], plan: Plan, calls: usize) -> Result<Duration, Error> {
        let Self { harness, device, client, .. } = self;
        let mut call =
            |number: usize| (harness.call)(inputs[number % inputs.len()].clone(), plan, number);
        let mut run = || {
            (1..calls).for_each(|number| drop(call(number)));
            call(0)
        };
        let graph = Graph::capture(device, || Ok(run()))?;
        let mut sample = || {
            let start = Instant::now();
            let Some(graph) = &graph else { return run().wait().map(|()| start.elapsed()) };
            // SAFETY: the harness and the inputs outlive the graph, and nothing else uses them. Its
            // capture launched all that Fusion held.
            let replay = || unsafe { graph.replay() };
            // The device works on this while the host opens the window, so the host's delay is not timed.
            if calls > 1 {
                replay()?;
            }
            let timed = client.profile(replay, "tuning");
            let (replayed, window) =
                timed.map_err(|error| Error::Launch(ErrorSource::new(error)))?;
            let ticks = cubecl::future::block_on(window.resolve());
            replayed.map(|()| ticks.map_or(start.elapsed(), |ticks| ticks.duration()))
        };
        // Without a graph the first sample also compiles, so there are always two.
        let mut least = sample()?.min(sample()?);
        for _ in 2..if least < FULL_TIME { SAMPLES } else { 2 } {
            least = least.min(sample()?);
        }
        Ok(least)
    }
}
