//! Operations that CubeCL 0.11 lacks. This is the only folder that knows CubeCL's compilers, which find
//! an operation's lowering by its interface.

pub mod amd_intrinsic;
pub mod attribute;
pub mod ptx;

#[cfg(feature = "cuda")]
mod ptx_lowering;
