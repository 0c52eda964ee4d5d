//! What every op's plans have in common.

use super::{Hardware, Refusal};
use std::{
    fmt::{Debug, Display},
    hash::Hash,
    panic::RefUnwindSafe,
};

/// A launch configuration, as plain data. A launch takes only one that [`best`](Self::best) or
/// [`validated`](Self::validated) gave for its device and shape.
///
/// Tuning caches store a plan as it prints, so each must print differently.
pub trait KernelPlan:
    Copy + Eq + Hash + Debug + Display + Send + Sync + RefUnwindSafe + 'static
{
    /// The sizes that the choice depends on.
    type Shape: Copy;

    /// Part of the op's key in the tuning cache. Raise it for the devices where a change moves which
    /// plan is fastest.
    fn kernel_version(_: &Hardware) -> u32 {
        1
    }

    /// The legal plans, best guess first.
    fn legal(hardware: &Hardware, shape: Self::Shape) -> Vec<Self>;

    /// The best guess, at the given cube dimension if there is one.
    fn best(
        hardware: &Hardware,
        shape: Self::Shape,
        cube_dim: Option<u32>,
    ) -> Result<Self, Refusal>;

    /// This plan, if the device can run it on `shape`.
    fn validated(self, hardware: &Hardware, shape: Self::Shape) -> Result<Self, Refusal>;

    /// The same plan, less any choice that it leaves to the batch. A row's sums then have one order.
    #[must_use]
    fn batch_invariant(self) -> Self {
        self
    }

    /// Whether timing this plan compiles little that `guess` does not need anyway.
    fn is_cheap_beside(self, _guess: Self) -> bool {
        true
    }

    /// The legal plans that are worth compiling to time them, best guess first. `guesses` are those
    /// of the op's other batch sizes, and of this one.
    fn promising(hardware: &Hardware, shape: Self::Shape, guesses: &[Self]) -> Vec<Self> {
        let mut plans = Self::legal(hardware, shape);
        plans.retain(|plan| guesses.iter().any(|&guess| plan.is_cheap_beside(guess)));
        plans
    }
}
