//! What every use of inline assembly needs.

use cubecl::{intrinsic, prelude::*};

/// Assembly that is given a mutable variable gets its address, and an argument may be one.
#[cube]
pub fn read<T: CubePrimitive>(variable: T) -> T {
    intrinsic!(|scope| variable.read_value(scope).into())
}
