//! Any op's plan, as one type.

use super::{Problem, discovery, table};
use crate::support::{
    device::{client, hardware},
    invariance,
};
use burn::tensor::Device;
use cubecl::client::Client;
use fused_ops_kernels::common::{Hardware, KernelPlan, Refusal};
use std::{
    any::{Any, TypeId},
    collections::HashMap,
    fmt,
    sync::{LazyLock, Mutex, PoisonError},
};

/// How an op is laid over a device. It is opaque and printable; the default is the one that
/// [`warm_up`](crate::warm_up) chose for the call's shape, or else the best guess. Flex ignores it.
///
/// A plan never changes what the mask keeps or the sampler draws. It may change the last bits of
/// a softmax, a norm, a GEMM or attention.
///
/// ```
/// # use burn_fused_ops::Plan;
/// assert_eq!(Plan::with_cube_dim(256).to_string(), "best guess at cube_dim=256");
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Plan(Choice);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
enum Choice {
    #[default]
    Guess,
    CubeDim(u32),
    Explicit(Interned),
    /// Validated for one call, on its way from the tensor function to the launch. Users never hold one.
    Resolved(Interned),
}

impl Plan {
    /// The best guess whose cubes have `units` units. A GPU takes any number from 32 to 256, and
    /// whole planes up to 1,024. A GEMM takes only the dimensions of its own plans.
    pub fn with_cube_dim(units: u32) -> Self {
        Self(Choice::CubeDim(units))
    }

    pub(crate) fn of(plan: impl KernelPlan) -> Self {
        Self(Choice::Explicit(Interned::new(plan)))
    }

    /// The legal plans of type `P`, best guess first, or the default on a device that runs no kernels.
    pub(crate) fn legal<P: KernelPlan>(shape: P::Shape, device: &Device) -> Vec<Self> {
        let legal = |hardware| P::legal(&hardware, shape).into_iter().map(Self::of).collect();
        hardware(device).map_or(vec![Self::default()], legal)
    }

    /// What a call on `rows` rows runs with. A tensor function asks this, so that a refusal reaches
    /// the caller's thread.
    pub(crate) fn resolve(
        self,
        problem: &impl Problem,
        rows: usize,
        device: &Device,
    ) -> Result<Self, Refusal> {
        let Some(client) = client(device) else { return Ok(self) };
        let plan = match invariance::planned_rows() {
            None => self.for_launch(problem, rows, &client)?,
            Some(planned) => {
                let plan = self.chosen(problem, planned, &client)?.batch_invariant();
                plan.validated(&Hardware::of(&client), problem.shape(rows))?
            }
        };
        Ok(Self(Choice::Resolved(Interned::new(plan))))
    }

    /// What a backend launches with. It validates only a plan that [`resolve`](Self::resolve) has not.
    pub(crate) fn for_launch<P: Problem>(
        self,
        problem: &P,
        rows: usize,
        client: &Client,
    ) -> Result<P::Plan, Refusal> {
        let tuned = || {
            let key = problem.key();
            discovery::record(client, problem, &key, rows)
                .or_else(|| table::find(client, &key, rows))
        };
        let plan = (self == Self::default()).then(tuned).flatten().unwrap_or(self);
        plan.chosen(problem, rows, client)
    }

    /// With no regard to tuning.
    fn chosen<P: Problem>(
        self,
        problem: &P,
        rows: usize,
        client: &Client,
    ) -> Result<P::Plan, Refusal> {
        let own = |plan: Interned| {
            plan.downcast::<P::Plan>().ok_or_else(|| Refusal::ForeignPlan(plan.0.to_string()))
        };
        let (hardware, shape) = (|| Hardware::of(client), problem.shape(rows));
        match self.0 {
            Choice::Guess => P::Plan::best(&hardware(), shape, None),
            Choice::CubeDim(units) => P::Plan::best(&hardware(), shape, Some(units)),
            Choice::Explicit(plan) => own(plan)?.validated(&hardware(), shape),
            Choice::Resolved(plan) => own(plan),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Choice::Guess => f.write_str("best guess"),
            Choice::CubeDim(units) => write!(f, "best guess at cube_dim={units}"),
            Choice::Explicit(plan) | Choice::Resolved(plan) => fmt::Display::fmt(plan.0, f),
        }
    }
}

trait AnyPlan: Any + fmt::Debug + fmt::Display + Sync + std::panic::RefUnwindSafe {}

impl<P: KernelPlan> AnyPlan for P {}

/// A plan that is stored once and for good, which keeps [`Plan`] `Copy`. An op has few, and each is
/// a few words.
#[derive(Debug, Clone, Copy)]
struct Interned(&'static dyn AnyPlan);

impl Interned {
    fn new<P: KernelPlan>(plan: P) -> Self {
        static BY_TYPE: LazyLock<Mutex<HashMap<TypeId, Box<dyn Any + Send>>>> =
            LazyLock::new(Mutex::default);
        let mut by_type = BY_TYPE.lock().unwrap_or_else(PoisonError::into_inner);
        let plans =
            by_type.entry(TypeId::of::<P>()).or_insert_with(|| Box::new(HashMap::<P, Self>::new()));
        let plans: &mut HashMap<P, Self> = plans.downcast_mut().expect("the map of this type");
        *plans.entry(plan).or_insert_with(|| Self(Box::leak(Box::new(plan))))
    }

    fn downcast<P: KernelPlan>(self) -> Option<P> {
        (self.0 as &dyn Any).downcast_ref().copied()
    }
}

impl PartialEq for Interned {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::addr_eq(self.0, other.0)
    }
}

impl Eq for Interned {}

impl std::hash::Hash for Interned {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        std::ptr::from_ref(self.0).addr().hash(state);
    }
}
