//! Float tensors, as the reference names their formats.

use burn::tensor::DType;
use burn_fused_ops::Plan;
use fused_ops_reference::bounds::Format;

/// The reference's name for a dtype.
pub fn format_of(dtype: DType) -> Format {
    match dtype {
        DType::F16 => Format::F16,
        DType::BF16 => Format::Bf16,
        _ => Format::F32,
    }
}

/// What a listed plan of attention rounds its weights to.
pub fn weights_of(plan: Plan, dtype: DType) -> Format {
    if plan.to_string().starts_with("prefill") { format_of(dtype) } else { Format::F32 }
}
