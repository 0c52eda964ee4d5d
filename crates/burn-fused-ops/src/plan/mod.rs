mod key;
pub(crate) mod tuned;

pub(crate) use key::{Key, Kind};

use burn::tensor::{DType, Device};
use cubecl::client::Client;
use fused_ops_kernels::{
    Hardware, Refusal,
    attention::AttentionPlan,
    gemm::{Gemm, GemmPlan},
    norm::NormPlan,
    selection::SelectionPlan,
    softmax::SoftmaxPlan,
};
use std::fmt;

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
    Softmax(SoftmaxPlan),
    Selection(SelectionPlan),
    Norm(NormPlan),
    Gemm(GemmPlan),
    Attention(AttentionPlan),
}

impl Plan {
    /// The best guess whose cubes have `units` units. A GPU takes any number from 32 to 256, and
    /// whole planes up to 1,024. A GEMM takes only the dimensions of its own plans.
    pub fn with_cube_dim(units: u32) -> Self {
        Self(Choice::CubeDim(units))
    }

    /// The plans worth timing for a softmax of `[rows, width]`, best guess first.
    pub fn for_softmax(shape: [usize; 2], device: &Device) -> Vec<Self> {
        Self::listed(Kind::Softmax, shape[0], &shape[1..], device)
    }

    /// The plans worth timing for the mask or the sampler on `[rows, vocab]`, best guess first.
    pub fn for_sampling(shape: [usize; 2], device: &Device) -> Vec<Self> {
        Self::listed(Kind::Selection, shape[0], &shape[1..], device)
    }

    /// The plans worth timing for a norm of `[rows, width]`, best guess first.
    pub fn for_norm(shape: [usize; 2], device: &Device) -> Vec<Self> {
        Self::listed(Kind::Norm, shape[0], &shape[1..], device)
    }

    /// The plans that can run an FP8 GEMM of `[tokens, outputs, inputs]`, best guess first.
    pub fn for_gemm(shape: [usize; 3], device: &Device) -> Vec<Self> {
        Self::listed(Kind::Gemm, shape[0], &shape[1..], device)
    }

    /// The plans worth timing for attention, best guess first.
    pub fn for_attention(device: &Device) -> Vec<Self> {
        Self::listed(Kind::Attention, 1, &[], device)
    }

    /// What a call on `rows` rows runs with, if the device can run it.
    pub(crate) fn resolve(self, key: Key, rows: usize, device: &Device) -> Result<Self, Refusal> {
        let Some(client) = client(device) else { return Ok(self) };
        let tuned = (self == Self::default()).then(|| tuned::find(&client, key, rows));
        let (plan, hardware) = (tuned.flatten().unwrap_or(self), &Hardware::of(&client));
        let [width, inputs, _] = key.widths;
        Ok(Self(match key.kind {
            Kind::Softmax => Choice::Softmax(plan.softmax(hardware, [rows, width])?),
            Kind::Selection | Kind::Draw => {
                Choice::Selection(plan.selection(hardware, [rows, width])?)
            }
            Kind::Attention | Kind::Fp8Attention => Choice::Attention(plan.attention(hardware)?),
            Kind::Norm => Choice::Norm(plan.norm(hardware, [rows, width])?),
            Kind::Gemm => Choice::Gemm(plan.gemm(hardware, [rows, width, inputs])?),
        }))
    }

    pub(crate) fn attention(self, hardware: &Hardware) -> Result<AttentionPlan, Refusal> {
        match self.0 {
            Choice::Attention(plan) => plan.validated(hardware),
            _ => AttentionPlan::best(hardware, self.cube_dim()?),
        }
    }

    pub(crate) fn gemm(
        self,
        hardware: &Hardware,
        shape @ [tokens, outputs, _]: [usize; 3],
    ) -> Result<GemmPlan, Refusal> {
        hardware.addresses(tokens * Gemm::pitch(outputs))?;
        match self.0 {
            Choice::Gemm(plan) => plan.validated(hardware),
            _ => GemmPlan::best(hardware, shape, self.cube_dim()?),
        }
    }

    /// For a norm that quantises, which has nothing else to choose.
    #[cfg(feature = "kernels")]
    pub(crate) fn norm_cube_dim(self) -> Result<Option<u32>, Refusal> {
        match self.0 {
            Choice::Norm(plan) => Ok(Some(plan.cube_dim())),
            _ => self.cube_dim(),
        }
    }

    pub(crate) fn norm(
        self,
        hardware: &Hardware,
        shape @ [rows, width]: [usize; 2],
    ) -> Result<NormPlan, Refusal> {
        hardware.addresses(rows * width)?;
        match self.0 {
            Choice::Norm(plan) => plan.validated(hardware),
            _ => NormPlan::best(hardware, shape, self.cube_dim()?),
        }
    }

    pub(crate) fn softmax(
        self,
        hardware: &Hardware,
        shape @ [rows, width]: [usize; 2],
    ) -> Result<SoftmaxPlan, Refusal> {
        hardware.addresses(rows * width)?;
        match self.0 {
            Choice::Softmax(plan) => plan.validated(hardware, width),
            _ => SoftmaxPlan::best(hardware, shape, self.cube_dim()?),
        }
    }

    pub(crate) fn selection(
        self,
        hardware: &Hardware,
        shape @ [rows, vocab]: [usize; 2],
    ) -> Result<SelectionPlan, Refusal> {
        hardware.addresses(rows * vocab)?;
        match self.0 {
            Choice::Selection(plan) => plan.validated(hardware, vocab),
            _ => SelectionPlan::best(hardware, shape, self.cube_dim()?),
        }
    }

    fn cube_dim(self) -> Result<Option<u32>, Refusal> {
        match self.0 {
            Choice::Guess => Ok(None),
            Choice::CubeDim(units) => Ok(Some(units)),
            _ => Err(Refusal::ForeignPlan(self.to_string())),
        }
    }

    fn listed(kind: Kind, rows: usize, widths: &[usize], device: &Device) -> Vec<Self> {
        let key = Key::new(kind, widths, DType::F32);
        hardware(device).map_or(vec![Self::default()], |hardware| key.legal(&hardware, rows))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Choice::Guess => f.write_str("best guess"),
            Choice::CubeDim(units) => write!(f, "best guess at cube_dim={units}"),
            Choice::Softmax(plan) => plan.fmt(f),
            Choice::Selection(plan) => plan.fmt(f),
            Choice::Norm(plan) => plan.fmt(f),
            Choice::Gemm(plan) => plan.fmt(f),
            Choice::Attention(plan) => plan.fmt(f),
        }
    }
}

/// The properties of a device that runs kernels.
pub(crate) fn hardware(device: &Device) -> Option<Hardware> {
    client(device).as_ref().map(Hardware::of)
}

/// The client of a device that runs kernels.
pub(crate) fn client(device: &Device) -> Option<Client> {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "kernels")]
        burn::backend::DispatchDevice::Cube(cube) => Some(cube.client()),
        #[allow(unreachable_patterns, reason = "the other variants depend on Burn's features")]
        _ => None,
    }
}
