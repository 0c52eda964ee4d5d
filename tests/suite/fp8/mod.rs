mod checkpoint;
mod gemm;
mod linear;
pub mod quantize;

use crate::support::Suite;

pub fn register(suite: &mut Suite) {
    quantize::register(suite);
    gemm::register(suite);
    linear::register(suite);
    checkpoint::register(suite);
}
