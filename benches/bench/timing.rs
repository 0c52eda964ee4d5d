//! The time of one call, in microseconds.

use anyhow::{Context, Result, ensure};
use burn::tensor::{DType, Device, Tensor, capture, read_sync};
use std::time::{Duration, Instant};

const FEWEST_CALLS: usize = 8;
const REPLAYS: usize = 11;
/// 2 GB, which takes even the fastest card half a millisecond to write.
const FILL: usize = 500_000_000;
/// Replays this long can meet the card's power limit, so what ran before them matters. Like the peers',
/// they follow a rest, with no untimed replay between them.
const LONG: Duration = Duration::from_millis(1);
const REST: Duration = Duration::from_millis(100);

/// Captures a call on each input set as one graph, and takes the median of its replays on the
/// device's clock. The outputs stay alive, so that they rotate through the cache too.
pub fn graph_time<I: Sync, O: Send>(
    device: &Device,
    sets: &[I],
    mut op: impl FnMut(&I) -> O + Send,
) -> Result<f64> {
    let calls = FEWEST_CALLS.next_multiple_of(sets.len());
    let mut graph =
        capture(device, move || sets.iter().cycle().take(calls).map(&mut op).collect::<Vec<O>>());
    ensure!(
        graph.is_hardware(),
        "this device did not capture a graph, so the host would be timed too"
    );
    let mut time = |is_long: bool| {
        device.sync()?;
        // Opening the window takes Burn several hops between threads. The device works on this
        // fill meanwhile, so that they are not timed, and an untimed replay then refills the cache.
        let _fill =
            Tensor::<1>::ones([if is_long { FILL / 4 } else { FILL }], (device, DType::F32));
        device.flush()?;
        if !is_long {
            // SAFETY: as below.
            unsafe { graph.replay() };
        }
        // SAFETY: the graph borrows its inputs and owns its outputs, and only this thread runs.
        let ((), window) = device.profile(|| _ = unsafe { graph.replay() })?;
        anyhow::Ok(read_sync(window.resolve()).context("the replay did no work")?.duration())
    };
    let is_long = time(false)? > LONG;
    if is_long {
        std::thread::sleep(REST);
    }
    let per_call = |_| Ok(time(is_long)?.as_secs_f64() * 1e6 / calls as f64);
    (0..REPLAYS).map(per_call).collect::<Result<_>>().map(median)
}

/// As [`graph_time`], for an op that takes its set and gives it back.
pub fn graph_time_in_place<I: Send>(
    device: &Device,
    sets: Vec<I>,
    mut op: impl FnMut(I) -> I + Send,
) -> Result<f64> {
    let indices: Vec<usize> = (0..sets.len()).collect();
    let mut sets: Vec<Option<I>> = sets.into_iter().map(Some).collect();
    graph_time(device, &indices, |&index| sets[index] = sets[index].take().map(&mut op))
}

/// For ops that run on the host, and so cannot be captured.
pub fn wall_time<O>(device: &Device, mut op: impl FnMut() -> O) -> Result<f64> {
    op();
    let call = |_| {
        device.sync()?;
        let start = Instant::now();
        let _output = op();
        device.sync()?;
        Ok(start.elapsed().as_secs_f64() * 1e6)
    };
    (0..3).map(call).collect::<Result<_>>().map(median)
}

/// For work that cannot be captured, but is long enough to keep the device busy while the host queues more.
#[cfg(feature = "autodiff")]
pub fn queued_time<O>(device: &Device, mut op: impl FnMut() -> O) -> Result<f64> {
    let calls = || (0..FEWEST_CALLS).map(|_| op()).collect::<Vec<O>>();
    Ok(wall_time(device, calls)? / FEWEST_CALLS as f64)
}

/// For a step that waits for its own result.
pub fn step_time(steps: usize, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let timed = |_| {
        let start = Instant::now();
        step().map(|()| start.elapsed().as_secs_f64() * 1e6)
    };
    (0..steps).map(timed).collect::<Result<_>>().map(median)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
