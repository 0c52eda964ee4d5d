//! Each op against the reference, on drawn inputs. The GEMM and attention draw theirs beside their
//! other tests.

pub mod draw;
mod layers;
mod sampling;

pub fn register(suite: &mut crate::support::Suite) {
    sampling::register(suite);
    layers::register(suite);
}
