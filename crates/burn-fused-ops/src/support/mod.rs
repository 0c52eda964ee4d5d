//! What every op builds on: errors, checks, views of tensors, state and graphs.

pub mod arguments;
#[cfg(feature = "autodiff")]
pub mod autodiff;
pub mod check;
pub mod checkpoint;
pub mod composition;
pub mod device;
pub mod error;
pub mod exclusion;
pub mod fault;
#[cfg(feature = "flex")]
pub mod flex;
pub mod from_host;
pub mod graph;
pub mod invariance;
pub mod json;
pub mod output;
pub mod rehearsal;
#[cfg(feature = "kernels")]
pub mod reshape;
pub mod setters;
pub mod state;
#[cfg(feature = "kernels")]
pub mod view;

#[cfg(feature = "rocm")]
mod amd_chip;
mod overwrite;
mod relaxed_capture;
