//! Float tensors, as the reference names their formats.

use burn::tensor::DType;
use fused_ops_reference::bounds::Format;

/// The reference's name for a dtype.
pub fn format_of(dtype: DType) -> Format {
    match dtype {
        DType::F16 => Format::F16,
        DType::BF16 => Format::Bf16,
        _ => Format::F32,
    }
}
