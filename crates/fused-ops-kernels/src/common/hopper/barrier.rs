//! mbarriers, by their addresses in shared memory, and the other ways that planes wait for each other.

use crate::common::extension::ptx::ptx;
use cubecl::{intrinsic, prelude::*};

/// [`fence_inits`] must follow.
#[cube]
pub fn init(barrier: u32, #[comptime] arrivals: usize) {
    intrinsic!(|scope| {
        ptx!(scope, format!("mbarrier.init.shared::cta.b64 [$barrier], {arrivals};"), barrier)
            .emit()
    })
}

/// Lets the cluster, and copies, see the mbarriers that this unit has initialised.
#[cube]
pub fn fence_inits() {
    intrinsic!(|scope| {
        ptx!(scope, "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;").emit()
    })
}

/// Returns once the mbarrier's phase of this parity is complete.
#[cube]
pub fn wait(barrier: u32, parity: u32) {
    intrinsic!(|scope| {
        let text = ".reg .pred done;
             again: mbarrier.try_wait.parity.shared::cta.b64 done, [$barrier], $parity;
             @!done bra again;";
        ptx!(scope, text, barrier, parity).emit()
    })
}

/// The first `cubes` lanes of the plane each arrive at the mbarrier in one cube of the cluster. They
/// arrive on behalf of all its lanes, which must have converged since their last access, as they do in
/// a `wgmma` wait. A `bar.warp.sync` here would cost the GEMM's narrow tiles 7%.
#[cube]
pub fn arrive_in_cluster(barrier: u32, #[comptime] cubes: usize) {
    arrive_unless_zero(barrier, 1u32, cubes);
}

/// The same, unless `count` is 0. LLVM would peel a loop to be rid of a test that it could see, and its
/// copies of accumulators would then serialise `wgmma`.
#[cube]
pub fn arrive_unless_zero(barrier: u32, count: u32, #[comptime] cubes: usize) {
    arrive_if_below(barrier, UNIT_POS % 32, count, cubes);
}

#[cube]
fn arrive_if_below(barrier: u32, lane: u32, count: u32, #[comptime] cubes: usize) {
    intrinsic!(|scope| {
        let arrival = match cubes {
            1 => "@mine mbarrier.arrive.shared::cta.b64 _, [$barrier];",
            _ => {
                ".reg .b32 remote; @mine mapa.shared::cluster.u32 remote, $barrier, $lane;
                 @mine mbarrier.arrive.shared::cluster.b64 _, [remote];"
            }
        };
        let text = format!(".reg .pred mine; setp.lt.u32 mine, $lane, {cubes}; setp.ne.and.u32 mine, $count, 0, mine;
             {arrival}");
        ptx!(scope, text, barrier, lane, count).emit()
    })
}

/// Orders the ordinary accesses to shared memory that this unit has synchronised with before later
/// copies and `wgmma`. In PTX's memory model a barrier alone orders only accesses through one proxy.
#[cube]
pub fn fence_async_proxy() {
    intrinsic!(|scope| ptx!(scope, "fence.proxy.async.shared::cta;").emit())
}

/// Every unit of every cube of the cluster must call.
#[cube]
pub fn sync_cluster() {
    intrinsic!(|scope| {
        ptx!(scope, "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;").emit()
    })
}

/// Gives registers up (`"dec"`), or waits for more (`"inc"`). The whole warpgroup must call.
#[cube]
pub fn set_registers(#[comptime] way: &str, #[comptime] count: usize) {
    intrinsic!(|scope| ptx!(scope, format!("setmaxnreg.{way}.sync.aligned.u32 {count};")).emit())
}

/// Orders the plane's accesses to shared memory. The whole plane must call.
#[cube]
pub fn sync_lanes() {
    intrinsic!(|scope| ptx!(scope, "bar.warp.sync -1;").emit())
}

/// Arrives at one of the cube's numbered barriers, which `units` complete, and with `waits` waits for
/// that. Number 0 is `sync_cube`'s. The whole plane must call.
#[cube]
pub fn numbered(number: u32, #[comptime] units: usize, #[comptime] waits: bool) {
    intrinsic!(|scope| {
        let action = if waits { "sync" } else { "arrive" };
        ptx!(scope, format!("bar.{action} $number, {units};"), number).emit()
    })
}
