//! What ops share: the device's properties, tensors, reductions, the FP8 codec and tensor core
//! instructions.

pub mod blocks;
pub mod dry_run;
pub mod known_answer;
pub mod overwrite;

pub(crate) mod assembly;
pub(crate) mod cast;
pub(crate) mod dependent_launch;
pub(crate) mod extension;
pub(crate) mod fp8;
pub(crate) mod grid;
pub(crate) mod hopper;
pub(crate) mod math;
pub(crate) mod mma;
pub(crate) mod per_row;
pub(crate) mod reduce;
pub(crate) mod residual;
pub(crate) mod rms;
pub(crate) mod row_tiling;
pub(crate) mod tensor_cores;
pub(crate) mod variant;
pub(crate) mod view;
pub(crate) mod weight;
pub(crate) mod widen;

mod hardware;
mod plan;
mod stream_local;

pub use hardware::{CubeShape, Hardware, Refusal};
pub use mma::{Half, Mma};
pub use per_row::PerRow;
pub use plan::KernelPlan;
pub use residual::Residual;
pub use rms::Rms;
pub use stream_local::StreamLocal;
pub use tensor_cores::TensorCores;
pub use view::TensorView;
