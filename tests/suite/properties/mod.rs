//! Each op against the reference, on drawn inputs.

mod attention;
pub mod draw;
mod experts;
mod gemm;
mod gradients;
mod layers;
mod sampling;

pub fn register(suite: &mut crate::support::Suite) {
    sampling::register(suite);
    layers::register(suite);
    gradients::register(suite);
    attention::register(suite);
    gemm::register(suite);
    experts::register(suite);
}
