//! Attributes of a kernel that CubeCL's LLVM compiler has no way to set. Under NVRTC they do nothing.

use crate::common::assembly::has_ptx;
use cubecl::{intrinsic, prelude::*};

/// That compiler ignores `cluster_dim`, so a kernel with one must call this with the same number.
#[cube]
pub fn require_cluster(#[comptime] cubes: usize) {
    if comptime![cubes > 1] {
        set("nvvm.cluster_dim", comptime![format!("{cubes},1,1")]);
    }
}

/// For a kernel whose occupancy would otherwise be lower than NVRTC gives it.
#[cube]
pub fn limit_registers(#[comptime] registers: usize) {
    if has_ptx(0u32) {
        set("nvvm.maxnreg", comptime![registers.to_string()]);
    }
}

#[cube]
fn set(#[comptime] name: &str, #[comptime] value: String) {
    intrinsic!(|scope| scope.register(&op::AttributeOp::new(
        scope.ctx_mut(),
        name.to_owned(),
        value
    )))
}

mod op {
    use cubecl::ir::{CanMaterialize, NoMemoryEffect, prelude::*};
    use pliron::builtin::attributes::StringAttr;

    #[cube_op(name = "fused_ops.attribute")]
    #[result_ty(none)]
    #[op_traits(CanMaterialize, NoMemoryEffect)]
    pub struct AttributeOp {
        pub key: StringAttr,
        pub setting: StringAttr,
    }
}

#[cfg(feature = "cuda")]
mod lowering {
    use super::op::AttributeOp;
    use cubecl_cpp::{shared::OpToCPP, target::Cuda};
    use cubecl_llvm::shared::to_llvm::prelude::*;
    use pliron_llvm::llvm_attrs::LlvmAttrValue;

    /// This is the interface of the last pass, by which the kernel has become a function of LLVM's.
    #[op_interface_impl]
    impl pliron_llvm::ToLLVMDialect for AttributeOp {
        fn rewrite(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _: &OperandsInfo,
        ) -> Result<()> {
            let parent = self.get_operation().deref(ctx).get_parent_op(ctx);
            let kernel = parent.and_then(|parent| Operation::get_op::<llvm::FuncOp>(parent, ctx));
            let kernel = kernel.expect("a function is converted before its body");
            let mut attributes =
                kernel.get_attr_llvm_func_attrs(ctx).map(|own| own.clone()).unwrap_or_default();
            let setting = LlvmAttrValue::Str(self.setting(ctx).as_str().to_owned());
            attributes.set(self.key(ctx).as_str(), setting);
            kernel.set_attr_llvm_func_attrs(ctx, attributes);
            rewriter.erase_operation(ctx, self.get_operation());
            Ok(())
        }
    }

    #[op_interface_impl]
    impl OpToCPP<Cuda> for AttributeOp {
        fn to_cpp(&self, _: &Context) -> String {
            String::new()
        }
    }
}
